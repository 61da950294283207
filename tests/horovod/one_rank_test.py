"""What needs no second process: arguments, refusals, files and the layout of the hosts."""

import json
import os
import zipfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
import weightbook.horovod.tensorflow as hvd
from tests import helpers
from weightbook.distribute._cluster import ranks
from weightbook.distribute._cluster.discovery.cluster import Cluster
from weightbook.distribute._cluster.world import World

X = helpers.normal(8, 3)


@helpers.quick
class OneRankTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        hvd.init()
        self.addCleanup(hvd.shutdown)

    def test_nothing_answers_before_init(self):
        hvd.shutdown()
        for call in hvd.rank, hvd.size, hvd.local_rank, lambda: hvd.allreduce(1.0):
            self.assertRaisesRegex(ValueError, r"Call hvd.init\(\) first", call)

    def test_a_process_that_started_tensorflow_alone_cannot_be_a_rank(self):
        config = {"cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}}
        config["task"] = {"type": "worker", "index": 0}
        tf.constant(0)
        with (
            mock.patch.dict(os.environ, TF_CONFIG=json.dumps(config)),
            mock.patch.object(ranks.process, "cluster", None),
        ):
            self.assertRaisesRegex(ValueError, "TensorFlow has already started", hvd.init)
            self.assertRaisesRegex(ValueError, "TensorFlow has already started", ranks._join)
            ranks.process.cluster = None  # As in a rank's child, which has the same environment.
            ranks._join()
            self.assertIsNone(ranks.process.cluster)

    def test_bad_splits_raise_both_types_through_a_layer_and_a_trace(self):
        def send(x):
            return wb.distribute.alltoall(x, [4, 4])[0]

        for call in send, tf.function(send), keras.layers.Lambda(send):
            with self.assertRaisesRegex(ValueError, "splits must be 1 integers") as caught:
                call(X)
            self.assertIsInstance(caught.exception, tf.errors.InvalidArgumentError)

    def test_the_layout_of_uneven_hosts(self):
        cluster, found = Cluster(None, ["a:1", "a:2", "b:1", "c:1", "c:2"]), []
        for rank in range(5):
            world = World(workers=5, worker=rank)
            with mock.patch.multiple(ranks.process, ranks=world, cluster=cluster):
                found.append(
                    [hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()]
                )
                self.assertFalse(hvd.is_homogeneous())
        expected = [[0, 2, 0, 3], [1, 2, 0, 2], [0, 1, 1, 3], [0, 2, 2, 3], [1, 2, 1, 2]]
        self.assertEqual(found, expected)

    @parameterized.parameters(
        (lambda: hvd.elastic.run, "hvd.elastic. Elastic training"),
        (lambda: hvd.keras.elastic, "Elastic training"),
        (lambda: wb.horovod.keras.ProcessSet([0]), "hvd.ProcessSet. Process sets"),
        (lambda: hvd.init(process_sets="dynamic"), "Process sets.*Leave out process_sets"),
        (lambda: hvd.init([0, 1]), "Leave out comm"),
        (lambda: hvd.allreduce(1.0, process_set=object()), "Leave out process_set"),
        (lambda: hvd.DistributedOptimizer(keras.optimizers.SGD(), process_set=1), "Process sets"),
        (lambda: wb.horovod.run, "weightbook launch"),
    )
    def test_what_is_missing_is_refused_by_name(self, use, words):
        self.assertRaisesRegex(NotImplementedError, words, use)

    @parameterized.parameters(
        ({"op": hvd.Adasum}, "Average or Sum"),
        ({"op": hvd.Sum, "gradient_predivide_factor": 2}, "needs op=Average"),
        ({"gradient_predivide_factor": 0}, "above 0"),
        ({"backward_passes_per_step": 0}, "backward_passes_per_step"),
        ({"optimizer": tf.compat.v1.train.AdamOptimizer()}, "Keras 3.*DistributedGradientTape"),
    )
    def test_bad_arguments(self, arguments, words):
        with self.assertRaisesRegex(ValueError, words):
            hvd.DistributedOptimizer(**{"optimizer": keras.optimizers.SGD()} | arguments)

    def test_wrapping_again_or_from_the_config_leaves_the_first_as_it_is(self):
        first = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), backward_passes_per_step=2)
        copy, second = first.from_config(first.get_config()), hvd.DistributedOptimizer(first)
        for optimizer, expected in (first, [0, -2]), (copy, [0, -2]), (second, [-1, -2]):
            variable = keras.Variable(0.0)
            for value in expected:
                optimizer.apply_gradients([(tf.constant(1.0), variable)])
                self.assertEqual(variable.numpy(), value)

    def test_a_dynamic_table_refuses_several_passes(self):
        table = wb.embeddings.DynamicEmbedding(1)
        inner = hvd.DistributedOptimizer(keras.optimizers.SGD(), backward_passes_per_step=2)
        optimizer = wb.embeddings.DynamicEmbeddingOptimizer(inner)
        with tf.GradientTape() as tape:
            loss = table([1])
        with self.assertRaisesRegex(ValueError, "Leave out backward_passes_per_step"):
            optimizer.apply(tape.gradient(loss, table.weights), table.weights)

    def test_the_calls_of_keras_2_that_horovods_guides_ask_for(self):
        model, optimizers = helpers.sequential((3,), keras.layers.Dense(3)), keras.optimizers
        for wrap in optimizers.get, optimizers.LossScaleOptimizer, hvd.DistributedOptimizer:
            model.compile(wrap(optimizers.Adam()), "mse", experimental_run_tf_function=False)
            model.optimizer.build(model.weights)
            paths = [variable.path for variable in model.optimizer.variables]
            self.assertEqual([variable.path for variable in model.optimizer.variables()], paths)
        self.assertLen(self.reloaded(model).optimizer.variables, 6)
        self.assertRaises(TypeError, model.compile, experimental_other=True)

    def test_a_file_holds_a_plain_optimizer(self):
        model = helpers.sequential((3,), hvd.SyncBatchNormalization(momentum=0.5))
        model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), "mse")
        model.train_on_batch(X, X)
        model.save(path := helpers.temp_dir(self) / "model.keras")
        with zipfile.ZipFile(path) as archive:
            config = json.loads(archive.read("config.json"))
        optimizer, layer = config["compile_config"]["optimizer"], config["config"]["layers"][1]
        self.assertEqual(
            [optimizer["module"], optimizer["class_name"]], ["keras.optimizers", "Adam"]
        )
        self.assertEqual(layer["registered_name"], "weightbook>SyncBatchNormalization")
        self.assertSameBits(keras.saving.load_model(path), model)

    def test_a_schedule_by_batch_needs_the_number_of_batches(self):
        model, rates = helpers.sequential((3,), keras.layers.Dense(3)), []
        model.compile("sgd", "mse")
        data = tf.data.Dataset.from_tensor_slices((X, X)).filter(lambda *_: True).batch(4)
        record = lambda batch, logs: rates.append(model.optimizer.learning_rate.numpy())  # noqa: E731

        def fit(data):
            schedule = hvd.keras.callbacks.LearningRateScheduleCallback
            callbacks = [schedule(0.1, lambda epoch: epoch, 1, 2, staircase=False)]
            callbacks.append(keras.callbacks.LambdaCallback(on_train_batch_end=record))
            model.fit(data, epochs=3, shuffle=False, callbacks=callbacks, verbose=0)

        self.assertRaisesRegex(ValueError, "Pass steps_per_epoch", fit, data)
        fit(data.apply(tf.data.experimental.assert_cardinality(2)))
        self.assertAllClose(rates, np.array([0.1, 0.1, 1, 1.5, 1.5, 1.5]) / 10)


if __name__ == "__main__":
    tf.test.main()
