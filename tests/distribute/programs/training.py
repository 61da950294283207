"""Keras's loops, the exporters and the evaluator on `cluster`, against one device."""

import contextlib
import os
import warnings

import keras
import numpy as np
import tensorflow as tf

import weightbook as wb
from tests import helpers
from tests.distribute import cluster
from tests.distribute.cluster import REPLICAS, SIZE, STRATEGY, WORKER, WORKERS
from weightbook import _wrappers

layers = keras.layers
# Batches of 5, 5 and 1: uneven shares, and then replicas with no example.
X, Y = helpers.normal(11, 6), helpers.normal(11, 2, seed=1)
QUIET = {"batch_size": 5, "verbose": 0}


def both(build, **options):
    """The model on one device and on the cluster."""
    pair = []
    for scope in contextlib.nullcontext(), STRATEGY.scope():
        keras.utils.set_random_seed(0)
        with scope:
            pair.append(build())
            pair[-1].compile(
                **{"optimizer": "sgd", "loss": "mse"} | {k: v() for k, v in options.items()}
            )
    if not isinstance(pair[1], _wrappers.Wrapper):
        wb.distribute.prepare(pair[1])
    return pair


def mlp(*more):
    return helpers.sequential(
        (6,), layers.Dense(5, "tanh", kernel_regularizer="l2"), *more, layers.Dense(2)
    )


def clustered_mlp():
    return wb.cluster_weights(mlp(), 4)


def already_a_mean(y, outputs):
    return tf.reduce_mean((y - outputs) ** 2)


class CustomStep(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = mlp()

    def call(self, x):
        return self.inner(x)

    @tf.function
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = keras.losses.MeanSquaredError()(data[1], self(data[0]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class TrainingTest(helpers.TestCase):
    def assertTrainAlike(self, single, distributed, x, y=None, atol=1e-5, **options):
        options = {"epochs": 2, "shuffle": False} | QUIET | options
        histories = [model.fit(x, y, **options).history for model in (single, distributed)]
        self.assertAllClose(distributed.get_weights()[:2], single.get_weights()[:2], atol=atol)
        self.assertAllClose(histories[1], histories[0], atol=atol, rtol=atol)

    def test_a_clustered_model_needs_no_call(self):
        clipped = lambda: keras.optimizers.SGD(0.1, 0.5, global_clipnorm=0.3)  # noqa: E731
        single, distributed = both(
            clustered_mlp, optimizer=clipped, metrics=lambda: [keras.metrics.RootMeanSquaredError()]
        )
        self.assertTrainAlike(single, distributed, X, Y, validation_data=(X[:7], Y[:7]))
        self.assertAllClose(distributed.predict(X, **QUIET), single(X), atol=1e-5)
        self.assertAllClose(distributed.predict_on_batch(X[:1]), single(X[:1]), atol=1e-5)
        self.assertAllClose(
            distributed.train_on_batch(X[:5], Y[:5]), single.train_on_batch(X[:5], Y[:5])
        )
        self.assertIs(distributed.distribute_strategy, STRATEGY)

    def test_every_replica_has_the_masks_and_ranges_of_one_device(self):
        def build():
            schedule = wb.pruning.PolynomialDecay(0.2, 0.6, 0, 4, frequency=1)
            pruned = wb.pruning.prune_low_magnitude(mlp(), schedule)
            return wb.quantization.quantize_model(wb.cluster_weights(pruned, 4))

        single, distributed = both(build)
        self.assertTrainAlike(single, distributed, X, Y, atol=1e-3)
        found = wb.pruning.sparsity(distributed)
        self.assertEqual([found[key] for key in found if key.endswith("kernel")], [0.6, 0.6])
        pairs = zip(single.non_trainable_weights, distributed.non_trainable_weights, strict=True)
        for expected, variable in pairs:
            self.assertEqual(variable.value.synchronization, tf.VariableSynchronization.ON_READ)
            copies = STRATEGY.experimental_local_results(variable.value)
            self.assertAllEqual(copies, [copies[0]] * REPLICAS)
            self.assertAllClose(copies[0], expected.numpy(), atol=1e-3)
        wb.distribute.broadcast_variables(distributed.variables, 0)
        self.assertAllClose(distributed.predict(X, **QUIET), single(X), atol=0.02)

    def test_masks_sparse_gradients_and_several_outputs(self):
        def build():
            ids = keras.Input((4,), dtype="int64")
            embedded = layers.Embedding(5, 3, mask_zero=True)(ids)
            pooled = layers.GlobalAveragePooling1D()(embedded)
            heads = {
                "each": layers.Dense(2)(embedded),
                "sum": layers.Dense(2)(pooled),
                "mean": pooled,
            }
            return keras.Model(ids, heads)

        def losses():
            total = keras.losses.MeanSquaredError(reduction="sum")
            return {"each": "mse", "sum": total, "mean": already_a_mean}

        ids = np.random.default_rng(0).integers(1, 5, (11, 4)) * np.tri(11, 4, dtype=int)
        y = {"each": helpers.normal(11, 4, 2), "sum": Y, "mean": X[:, :3]}
        single, distributed = both(build, loss=losses)
        self.assertTrainAlike(single, distributed, ids, y)

    def test_synchronized_batch_norm_sample_weights_and_steps_per_execution(self):
        single, distributed = both(
            lambda: mlp(layers.BatchNormalization(synchronized=True)),
            loss=lambda: keras.losses.MeanSquaredError(reduction="mean_with_sample_weight"),
            steps_per_execution=lambda: 2,
        )
        self.assertTrainAlike(
            single, distributed, X, Y, sample_weight=np.arange(1.0, 12), atol=1e-4
        )

    def test_an_overflow_on_one_replica_skips_the_step_on_all(self):
        scaled = lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**100)  # noqa: E731
        single, distributed = both(mlp, optimizer=scaled)
        self.assertTrainAlike(
            single, distributed, X, np.where(np.arange(11)[:, None] == 4, 1e12, Y)
        )
        self.assertEqual(distributed.optimizer.dynamic_scale.numpy(), 2.0**98)

    def test_a_custom_step_on_a_generator(self):
        single, distributed = both(CustomStep)
        for model in single, distributed:
            batches = ((X[i : i + 5], Y[i : i + 5]) for i in range(0, 11, 5))
            model.fit(batches, shuffle=False, verbose=0)
        self.assertAllClose(distributed.get_weights(), single.get_weights())

    def test_validation_reads_its_data_as_often_as_on_one_device_and_fit_leaves_no_override(self):
        def batches():
            passes[-1] += 1
            yield X[:5], Y[:5]

        spec = tf.TensorSpec([None, 6]), tf.TensorSpec([None, 2])
        validation = tf.data.Dataset.from_generator(batches, output_signature=spec)
        passes = []
        for model in both(mlp):
            passes.append(0)
            model.fit(X, Y, epochs=2, validation_data=validation, **QUIET)
            self.assertNoCommonElements(vars(model), ["compute_loss", "get_metrics_result"])
            self.assertNotIn("apply", vars(model.optimizer))
        self.assertEqual(passes, [2, 2])

    def test_a_copy_on_one_device_trains_by_itself(self):
        single, distributed = both(mlp)
        before = distributed.get_weights()
        copy = wb.strip_clustering(wb.cluster_weights(distributed, 256))
        copy.compile("sgd", "mse")
        self.assertTrainAlike(single, copy, X, Y)
        self.assertAllClose(distributed.get_weights(), before, atol=0, rtol=0)

    def test_ragged_and_sparse_batches(self):
        class Doubling(keras.Model):
            def predict_step(self, data):
                return {"ragged": data["ragged"] * 2, "sparse": data["sparse"] * 2.0}

        ragged = tf.RaggedTensor.from_row_lengths(np.arange(10.0), [3, 0, 1, 2, 4, 0])
        data = {"ragged": ragged, "sparse": tf.sparse.from_dense(X[:6] * (X[:6] > 0))}
        with STRATEGY.scope():
            model = wb.distribute.prepare(Doubling())
        outputs = model.predict(tf.data.Dataset.from_tensor_slices(data).batch(5), verbose=0)
        self.assertAllEqual(outputs["ragged"], ragged * 2)
        self.assertAllEqual(tf.sparse.to_dense(outputs["sparse"]), np.maximum(2 * X[:6], 0))

    def test_each_worker_may_read_its_own_data(self):
        def own(context):
            rows = tf.data.Dataset.from_tensor_slices((X, Y))
            return rows.shard(WORKERS, context.input_pipeline_id).batch(3)

        single, distributed = both(mlp)
        results = distributed.evaluate(STRATEGY.distribute_datasets_from_function(own), verbose=0)
        self.assertAllClose(results, single.evaluate(X, Y, verbose=0))

    def test_a_worker_whose_own_data_is_shorter_joins_the_other_steps(self):
        # Each replica takes one example a step. The chief has data for 3 steps, the others for 1.
        x, y = helpers.normal(SIZE + 2 * REPLICAS, 6), helpers.normal(SIZE + 2 * REPLICAS, 2)
        rows = tf.data.Dataset.from_tensor_slices((x, y))
        own = rows.skip(WORKER * REPLICAS).take(REPLICAS)
        own = own if WORKER else own.concatenate(rows.skip(SIZE))
        shards = STRATEGY.distribute_datasets_from_function(lambda _: own.batch(1))
        whole = rows.take(SIZE).batch(SIZE).concatenate(rows.skip(SIZE).batch(REPLICAS))

        single, distributed = both(mlp)
        histories = [
            model.fit(data, validation_data=data, epochs=2, shuffle=False, verbose=0).history
            for model, data in ((single, whole), (distributed, shards))
        ]
        self.assertAllClose(histories[1], histories[0], atol=1e-5)
        self.assertAllClose(distributed.get_weights()[0], single.get_weights()[0], atol=1e-5)
        self.assertAllClose(distributed.predict(shards, verbose=0), single(x), atol=1e-5)

    def test_a_step_exchanges_the_gradients_and_no_index(self):
        def build():
            source = helpers.sequential((6,), layers.Dense(64), layers.Dense(2))
            return wb.cluster_weights(source, 4, preserve_sparsity=True)

        distributed, graphs = both(build)[1], []
        train_step = distributed.train_step

        def watched(data):
            graphs.append(tf.compat.v1.get_default_graph())
            return train_step(data)

        vars(distributed)["train_step"] = watched
        distributed.fit(X[:8], Y[:8], batch_size=4, verbose=0)
        operations = graphs[-1].get_operations()
        self.assertTrue(
            any(
                op.type == "AssignVariableOp" and op.get_attr("dtype") == tf.int64
                for op in operations
            )
        )
        sent = [op.inputs[0] for op in operations if op.type.startswith("Collective")]
        if WORKERS == 1:
            self.skipTest("mirrored.py counts the copies within a process.")
        self.assertEqual({tensor.dtype for tensor in sent}, {tf.float32})
        gradients = sum(v.shape.num_elements() for v in distributed.trainable_variables)
        logs = 1  # The loss.
        self.assertEqual(sum(x.shape.num_elements() for x in sent), REPLICAS * (gradients + logs))

    def test_only_the_chief_writes(self):
        folder = cluster.shared_folder(self)
        distributed = both(clustered_mlp)[1]
        callbacks = [
            keras.callbacks.ModelCheckpoint(folder / f"{WORKER}.keras"),
            keras.callbacks.CSVLogger(folder.with_name(f"log{WORKER}.csv")),
            keras.callbacks.LambdaCallback(
                on_epoch_end=lambda *_: self.assertEqual(
                    wb.distribute.keras.allreduce(1, op=wb.distribute.Sum), SIZE
                )
            ),
        ]
        distributed.fit(X, Y, callbacks=callbacks, **QUIET)
        self.assertEqual(folder.with_name(f"log{WORKER}.csv").exists(), WORKER == 0)
        expected = distributed(X)
        for variable in distributed.trainable_weights:
            for rank, copy in zip(cluster.RANKS, variable.value.values, strict=True):
                copy.assign(copy * (rank + 1))

        for save in "checkpoint", "packed", "saved_model":
            with STRATEGY.scope():
                getattr(wb.export, f"save_{save}")(distributed, folder / f"{save}{WORKER}")
        # A worker returns only once the chief has written.
        served = tf.saved_model.load(str(folder / "saved_model0"))
        restored = wb.export.load_packed(folder / "packed0")
        wb.export.restore_checkpoint(distributed, folder / "checkpoint0")
        for model in (
            restored,
            distributed,
            served.serve,
            keras.saving.load_model(folder / "0.keras"),
        ):
            self.assertAllClose(model(X), expected, atol=1e-5)
        self.assertCountEqual({name.partition(".")[0][-1] for name in os.listdir(folder)}, "0")

        with self.assertRaisesRegex(OSError, "is a folder"):
            wb.export.save_packed(distributed, folder)
        if WORKER == 0:
            wb.export.save_packed(distributed, folder.with_name("alone"))
            distributed.save(folder.with_name("alone.keras"))
        wb.distribute.barrier()
        distributed.save_weights(folder / "last.weights.h5")
        distributed.load_weights(folder / "last.weights.h5")

    def test_compiling_outside_the_scope_is_an_error(self):
        distributed, metric = both(mlp)[1], keras.metrics.MeanAbsoluteError()
        distributed.compile("sgd", "mse")
        self.assertRaisesRegex(ValueError, "call compile, in `with", distributed.fit, X, Y)
        with STRATEGY.scope():
            distributed.compile("sgd", "mse", metrics=[metric])
        self.assertRaisesRegex(
            ValueError, "mean_absolute_error.* outside", distributed.evaluate, X, Y
        )

    def test_a_model_from_outside_the_scope_is_refused_on_workers(self):
        model = mlp()
        if WORKERS > 1:
            self.assertRaisesRegex(ValueError, "outside the strategy", wb.distribute.prepare, model)
        else:
            self.assertIs(wb.distribute.prepare(model), model)

    def test_the_evaluator_resumes(self):
        single, distributed = both(clustered_mlp, metrics=lambda: ["mae"])
        rows = tf.data.Dataset.from_tensor_slices((X, Y)).batch(5)
        fails = tf.Variable(True)

        def check(x, y):
            with tf.control_dependencies([tf.Assert(~fails | (tf.shape(x)[0] > 1), ["cut"])]):
                return tf.identity(x), y

        with STRATEGY.scope():
            metrics = [keras.metrics.MeanAbsoluteError("mae")]
        folder = cluster.shared_folder(self)
        evaluator = wb.distribute.CheckpointedEvaluator(rows.map(check), metrics, folder, 1)
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "cut"):
            evaluator.evaluate(distributed, 7)
        fails.assign(False)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*afresh")
            for _ in range(2):
                self.assertAllClose(
                    evaluator.evaluate(distributed, 7), {"mae": abs(single(X) - Y).numpy().mean()}
                )
        self.assertEqual(os.listdir(folder / "eval" / "step_7"), ["results.json"])
