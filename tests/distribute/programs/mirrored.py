"""Clustering under MirroredStrategy. `mirrored_test.py` runs this in a process for each size."""

import contextlib
import os

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.compression import subjects
from tests.conformance import models
from tests.export import runtimes
from weightbook.clustering import codebooks

REPLICAS = int(os.environ["REPLICAS"])
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * REPLICAS
)
STRATEGY = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(REPLICAS)])


def copies(variable):
    return STRATEGY.experimental_local_results(variable.value)


def fitted(clustered, x, y):
    models.compiled(clustered, x, keras.optimizers.SGD(0.05, momentum=0.5))
    clustered.fit(x, y, batch_size=6, epochs=3, shuffle=False, verbose=0)
    return clustered


def distributed_mlp(**options):
    source, x = models.BY_NAME["mlp"].build()
    with STRATEGY.scope():
        return wb.cluster_weights(source, 16, **options), x, models.targets(source, x)


class MirroredTest(helpers.TestCase):
    @parameterized.named_parameters(
        ("mlp", "mlp", {"cluster_gradient_aggregation": "avg"}),
        ("two_heads", "two_heads", {}),
        ("subclassed", "subclassed", {"cluster_per_channel": True}),
        ("tied", "tied", {"preserve_sparsity": True}),
        ("attention", "attention", {"overrides": {"einsum": None}}),
    )
    def test_training_equals_one_device(self, name, options):
        source, x = models.BY_NAME[name].build()
        y = models.targets(source, x)
        single = fitted(wb.cluster_weights(source, 4, **options), x, y)
        with STRATEGY.scope():
            clustered = fitted(wb.cluster_weights(source, 4, **options), x, y)
            inside = wb.strip_clustering(clustered)
        outside = wb.strip_clustering(clustered)
        for key, book in codebooks(single).items():
            self.assertAllEqual(codebooks(clustered)[key].indices, book.indices)
        self.assertLen(copies(inside.weights[0]), REPLICAS)
        self.assertLen(copies(outside.weights[0]), 1)
        self.assertAllClose(clustered.predict(x, verbose=0), single(x), atol=1e-4)
        for model in clustered, inside, outside:
            self.assertAllClose(model(x), single(x), atol=1e-4)

    def test_indices_move_and_the_replicas_agree(self):
        clustered, x, y = distributed_mlp()
        indices = helpers.named(clustered, "indices")
        before = [variable.numpy() for variable in indices]
        with STRATEGY.scope():
            fitted(clustered, x, y)
        for variable, old in zip(indices, before, strict=True):
            self.assertEqual(variable.value.synchronization, tf.VariableSynchronization.ON_READ)
            self.assertEqual(variable.value.aggregation, tf.VariableAggregation.ONLY_FIRST_REPLICA)
            self.assertLen({copy.device for copy in copies(variable)}, REPLICAS)
            for copy in copies(variable):
                self.assertNotAllEqual(copy, old)
                self.assertAllEqual(copy, copies(variable)[0])

    def test_each_replica_computes_its_own_and_a_read_gives_replica_0(self):
        clustered, x, _ = distributed_mlp()
        centroids = codebooks(clustered)["hidden/kernel"].centroids
        for i, copy in enumerate(copies(helpers.by_key(clustered)["hidden/kernel"])):
            copy.assign(np.full(copy.shape, centroids[i + 1]))
        indices = helpers.named(clustered, "indices")[0]

        def check():
            for i, copy in enumerate(copies(indices)):
                self.assertAllEqual(copy.numpy().view("uint8"), np.full(96, i + 1))
            with STRATEGY.scope():
                self.assertAllEqual(indices.numpy().view("uint8"), np.ones(96))

        tf.function(lambda: STRATEGY.run(lambda: clustered(x, training=True)))()
        check()
        indices.assign(np.zeros(indices.shape, "int64"))
        self.assertAllEqual(codebooks(clustered)["hidden/kernel"].indices, np.ones((6, 16)))
        check()
        stripped = wb.strip_clustering(clustered)
        self.assertAllEqual(stripped.weights[0], np.full((6, 16), centroids[1]))

    def test_no_index_crosses_between_replicas(self):
        clustered, x, y = distributed_mlp(preserve_sparsity=True)
        with STRATEGY.scope():
            optimizer = keras.optimizers.SGD()
            optimizer.build(clustered.trainable_variables)

        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(clustered(x, training=True) - y))
            variables = clustered.trainable_variables
            optimizer.apply(tape.gradient(loss, variables), variables)

        graph = tf.function(lambda: STRATEGY.run(step)).get_concrete_function().graph
        operations = graph.get_operations()
        sent = [op.inputs[0] for op in operations if op.type.startswith("Collective")]
        copied = [
            tensor
            for op in operations
            for tensor in op.inputs
            if op.device and tensor.device and op.device != tensor.device
            if tensor.shape.rank  # Not the optimizer's count of steps.
        ]
        # Exactly the gradients: one float for each trainable value, from each replica.
        self.assertEqual({tensor.dtype for tensor in sent + copied}, {tf.float32})
        self.assertEqual(
            sum(tensor.shape.num_elements() for tensor in sent + copied),
            REPLICAS * sum(v.shape.num_elements() for v in clustered.trainable_variables),
        )

    def test_a_distributed_source_is_clustered_in_its_own_scope(self):
        with STRATEGY.scope():
            source = models.mlp()
        for in_place in False, True:
            clustered = wb.cluster_weights(source, 4, in_place=in_place)
            self.assertIs(clustered.distribute_strategy, STRATEGY)
            self.assertEqual({len(copies(v)) for v in clustered.weights}, {REPLICAS})

    def test_in_place_needs_a_distributed_source(self):
        source = models.mlp()
        with STRATEGY.scope(), self.assertRaisesRegex(ValueError, "in the strategy's scope"):
            wb.cluster_weights(source, 4, in_place=True)

    def test_files_open_under_any_number_of_replicas(self):
        clustered, x, y = distributed_mlp(preserve_sparsity=True)
        with STRATEGY.scope():
            fitted(clustered, x, y)
        single = self.reloaded(clustered)
        self.assertAllClose(single(x), clustered(x))
        with STRATEGY.scope():
            again = self.reloaded(single)
        restored = distributed_mlp(preserve_sparsity=True)[0]
        prefix = tf.train.Checkpoint(clustered).save(os.path.join(self.get_temp_dir(), "c"))
        tf.train.Checkpoint(restored).restore(prefix).expect_partial()
        for model in again, restored:
            pairs = zip(*(helpers.named(m, "indices") for m in (model, clustered)), strict=True)
            for variable, saved in pairs:
                self.assertAllEqual(copies(variable), [saved.numpy()] * REPLICAS)
            self.assertAllClose(model.predict(x, verbose=0), clustered(x), atol=1e-6)
        for model in single, again:
            model.fit(x, y, shuffle=False, verbose=0)
        self.assertAllClose(again(x), single(x), atol=1e-5)

    def test_exporters_read_replica_0_alone(self):
        source, x = models.BY_NAME["convolutional"].build()
        with STRATEGY.scope():
            clustered = wb.cluster_weights(source, 4)
        # Replica 0's indices go out of date, and everything of the others goes wrong.
        latent = helpers.by_key(clustered)["conv/kernel"]
        latent.assign(-latent)
        expected, directory = clustered(x), helpers.temp_dir(self)
        for variable in clustered.weights:
            for copy in copies(variable)[1:]:
                copy.assign(-copy - 1)
        for scope in contextlib.nullcontext(), STRATEGY.scope():
            with scope, helpers.packing_everything():
                wb.export.save_checkpoint(clustered, directory / "checkpoint")
                wb.export.save_packed(clustered, directory / "packed")
                wb.export.save_saved_model(clustered, directory / "saved")
                wb.export.save_litert(clustered, directory / "litert")
            restored, served = source, tf.saved_model.load(str(directory / "saved"))
            wb.export.restore_checkpoint(restored, directory / "checkpoint")
            for model in restored, wb.export.load_packed(directory / "packed"), served.serve:
                self.assertAllClose(model(x), expected, atol=1e-5)
            self.assertAllClose(
                runtimes.run_litert(directory / "litert", x)[0], expected, atol=1e-5
            )

    def test_grids_are_exported_from_replica_0(self):
        x, directory = helpers.normal(64, 64), helpers.temp_dir(self)
        with STRATEGY.scope():
            source = helpers.sequential((64,), keras.layers.Dense(64))
            small = wb.compress(source, bits=4, runtime="onnx")
            expected = small(x)
            for variable in small.weights:
                for copy in copies(variable)[1:]:
                    copy.assign(-copy - 1)
            wb.export.save_onnx(small, directory / "onnx")
            wb.export.save_litert(small, directory / "litert")
        self.assertIn("MatMulNBits", runtimes.onnx_ops(directory / "onnx"))
        (from_onnx,) = runtimes.run_onnx(directory / "onnx", x).values()
        for outputs in from_onnx, runtimes.run_litert(directory / "litert", x)[0]:
            self.assertLess(runtimes.error(outputs, expected), 0.02)

    def test_exported_files_fill_every_replica(self):
        def build():
            stack = keras.layers.Dense(400, name="plain"), keras.layers.Dense(400)
            source = helpers.sequential((400,), *stack)
            return wb.cluster_weights(source, 4, "linear", overrides={"plain": None})

        single, directory, x = build(), helpers.temp_dir(self), helpers.normal(6, 400)
        wb.export.save_checkpoint(single, directory / "checkpoint")
        wb.export.save_packed(single, directory / "packed")
        with STRATEGY.scope():
            restored, loaded = build(), wb.export.load_packed(directory / "packed", clustered=True)
        wb.export.restore_checkpoint(restored, directory / "checkpoint")
        for model in restored, loaded:
            for variable in model.weights:
                self.assertAllEqual(copies(variable), [variable.numpy()] * REPLICAS)
            self.assertAllClose(model.predict(x, verbose=0), single(x), atol=1e-5)
        wb.export.save_saved_model(loaded, directory / "saved")
        served = tf.saved_model.load(str(directory / "saved"))
        self.assertAllClose(served.serve(x), single(x), atol=1e-5)

    def test_compress_and_distill(self):
        def run():
            model = subjects.lookup_model()
            clustered = wb.compress(model, plan=subjects.PLAN, calibration_data=ids, tuning_steps=0)
            wb.distill(model, clustered, tf.data.Dataset.from_tensors(ids), epochs=2, verbose=0)
            return clustered, wb.compare(model, clustered, ids)

        ids = subjects.IDS[:12]
        _, single = run()
        with STRATEGY.scope():
            clustered, found = run()
        self.assertLen(copies(clustered.trainable_weights[0]), REPLICAS)
        self.assertAllClose(found.error, single.error, rtol=1e-3)

    def test_synchronized_batch_norm_constraints_and_unbuilt_layers(self):
        def build():
            keras.utils.set_random_seed(0)
            dense = keras.layers.Dense(5, kernel_constraint="non_neg", kernel_regularizer="l2")
            norm = keras.layers.BatchNormalization(synchronized=True)
            return wb.distribute.prepare(
                helpers.sequential((6,), wb.cluster_weights(dense, 4), norm)
            )

        x, y = helpers.normal(12, 6), helpers.normal(12, 5)
        single = fitted(build(), x, y)
        with STRATEGY.scope():
            clustered = fitted(build(), x, y)
        self.assertAllClose(clustered(x), single(x), atol=1e-4)
