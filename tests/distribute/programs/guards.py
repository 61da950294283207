"""What `fit`, `evaluate` and `predict` do about workers whose weights or batches differ."""

import contextlib
import random
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.distribute.cluster import STRATEGY, WORKER, shared_folder
from weightbook.distribute._training.guards import guard

layers = keras.layers
X, Y = helpers.normal(16, 3), helpers.normal(16, 2, seed=1)
QUIET = {"batch_size": 4, "verbose": 0}


class Unlabelled(layers.Dense):
    def call(self, x):
        self.add_loss(keras.ops.mean(super().call(x) ** 2))
        return x


def prepared(*stack, loss="mse"):
    with STRATEGY.scope():
        model = wb.distribute.prepare(helpers.sequential((3,), *(make() for make in stack)))
        model.compile(keras.optimizers.SGD(0.1, momentum=0.5), loss)
    return model


def nudge(variable, factor):
    """Changes the variable on worker 1 alone."""
    if WORKER == 1:
        variable.assign(variable * factor)


class GuardsTest(helpers.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        frozen = lambda: layers.Dense(3, trainable=False, name="frozen")  # noqa: E731
        cls.model = prepared(frozen, layers.BatchNormalization, lambda: layers.Dense(2))

    @contextlib.contextmanager
    def assertSays(self, pattern):
        """The block gives one warning about the workers, or none if `pattern` is None."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        said = [str(w.message) for w in caught if "The workers" in str(w.message)]
        self.assertLen(said, 1 if pattern else 0, said)
        if pattern:
            self.assertRegex(said[0], pattern)

    def assertAllHaveTheChiefs(self, variables):
        for variable in variables:
            for copy in STRATEGY.experimental_local_results(variable.value):
                self.assertAllEqual(copy, wb.distribute.broadcast(copy, 0))

    def test_ordinary_use_gives_no_warning(self):
        with self.assertSays(None):
            for _ in range(2):  # By the second time, the workers' BatchNorm statistics differ.
                self.model.fit(X, Y, epochs=2, validation_data=(X, Y), **QUIET)
            self.model.train_on_batch(X[:4], Y[:4])
            self.model.predict(X, **QUIET)

    @parameterized.parameters("fit", "evaluate", "predict", "train_on_batch")
    def test_weights_that_only_the_chief_has_loaded_are_taken(self, method):
        model, value = self.model, len(method) / 16  # Not that of the case before.
        model.fit(X, Y, **QUIET)
        if WORKER == 0:
            model.set_weights([np.full_like(w, value) for w in model.get_weights()])
            model.optimizer.momentums[0].assign([1.0, 2.0, 3.0])
        data = [X] if method == "predict" else [X, Y]
        with self.assertSays("different weights .*frozen/kernel and .* taken the chief's"):
            getattr(model, method)(*data, **({} if "batch" in method else QUIET))
        self.assertAllEqual(model.weights[0], np.full([3, 3], value))
        self.assertAllHaveTheChiefs([*model.trainable_weights, *model.optimizer.variables])

    def test_the_chiefs_callbacks_may_load_weights_before_and_after_training(self):
        change = lambda logs: nudge(self.model.trainable_weights[0], 2)  # noqa: E731
        callback = keras.callbacks.LambdaCallback(on_train_begin=change, on_train_end=change)
        with self.assertSays("different weights"):
            self.model.fit(X, Y, callbacks=[callback], **QUIET)
        with self.assertSays("different weights"):
            self.model.evaluate(X, Y, **QUIET)

    @parameterized.product(weight=[0, -2], checks_often=[False, True])
    def test_drift_stops_every_worker(self, weight, checks_often):
        seen, variable = [], self.model.weights[weight]

        def after_batch(batch, logs):
            seen.append(batch)
            nudge(variable, 1.001 if batch == 1 else 1)

        callback = keras.callbacks.LambdaCallback(on_train_batch_end=after_batch)
        with (
            mock.patch.object(guard, "_STEP_TIME_PER_CHECK_TIME", 1e-9 if checks_often else 1e9),
            self.assertRaisesRegex(ValueError, f"drifted apart .{variable.path}"),
        ):
            self.model.fit(X, Y, callbacks=[callback], **QUIET)
        self.assertEqual(seen, [0, 1] if checks_often else [0, 1, 2, 3])
        wb.distribute.broadcast_variables(self.model.weights, 0)

    def test_a_difference_in_rounding_is_removed_without_a_word(self):
        change = lambda epoch, logs: nudge(self.model.weights[-2], 1 + 2**-21)  # noqa: E731
        callback = keras.callbacks.LambdaCallback(on_epoch_end=change)
        with self.assertSays(None):
            self.model.fit(X, Y, callbacks=[callback], **QUIET)
        self.assertAllHaveTheChiefs(self.model.trainable_weights)

    def assertRefusesBatches(self, method, *args, **kwargs):
        self.assertRaisesRegex(ValueError, "read different batches", method, *args, **kwargs)

    def test_different_batches_are_refused(self):
        last_differs = np.concatenate([Y[:-1], Y[-1:] + WORKER])
        self.assertRefusesBatches(self.model.evaluate, X, last_differs, **QUIET)
        before = self.model.trainable_weights[-1].numpy()
        self.assertRefusesBatches(self.model.fit, X + WORKER, Y, **QUIET)
        self.assertAllEqual(self.model.trainable_weights[-1], before)
        self.assertRefusesBatches(self.model.predict, X + WORKER, **QUIET)
        shard = tf.data.Dataset.from_tensor_slices(X).shard(4, WORKER).batch(4)
        unlabelled = prepared(lambda: Unlabelled(2), loss=None)
        self.assertRefusesBatches(unlabelled.fit, shard, shuffle=False, verbose=0)

    def test_random_augmentation_is_told_from_shards_with_equal_labels(self):
        noise = layers.GaussianNoise(0.1)
        noise.seed_generator.state.assign([WORKER, 0])

        def augmented(rows):
            rows = rows.cache().shuffle(4, 0)
            rows = rows.map(lambda x, y: (x + tf.random.normal([3]), y), num_parallel_calls=2)
            return rows.batch(4).map(lambda x, y: (noise(x, training=True), y))

        rows = tf.data.Dataset.from_tensor_slices((X, np.zeros_like(Y)))
        history = self.model.fit(augmented(rows), shuffle=False, verbose=0).history
        self.assertTrue(np.isfinite(history["loss"]).all())
        for shard in rows.shard(4, WORKER), rows.skip(WORKER).take(4):
            self.assertRefusesBatches(self.model.fit, augmented(shard), shuffle=False, verbose=0)

    def test_data_from_python_is_shuffled_and_augmented_alike(self):
        class Noisy(keras.utils.PyDataset):
            num_batches = 8

            def __getitem__(self, i):
                return X[2 * i : 2 * i + 2] + np.random.normal(), Y[2 * i : 2 * i + 2]

        random.seed(WORKER)
        np.random.seed(WORKER)
        self.assertLen(self.model.fit(Noisy(), epochs=2, verbose=0).history["loss"], 2)

    def test_a_shard_is_not_sharded_again(self):
        rows = tf.data.Dataset.from_tensor_slices((X, Y))
        whole = STRATEGY.experimental_distribute_dataset(rows.shuffle(16, 0).batch(12))
        self.assertAllClose(
            self.model.evaluate(whole, verbose=0), self.model.evaluate(X, Y, **QUIET), atol=1e-5
        )
        twice = STRATEGY.experimental_distribute_dataset(rows.shard(4, WORKER).batch(4))
        self.assertRaisesRegex(ValueError, "shards it again", self.model.fit, twice, verbose=0)

    def test_the_evaluator_is_guarded_too(self):
        rows = tf.data.Dataset.from_tensor_slices((X + WORKER, Y)).batch(4)
        evaluator = wb.distribute.CheckpointedEvaluator(rows, ["mae"], shared_folder(self))
        self.assertRefusesBatches(evaluator.evaluate, self.model, 1)
        rows = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)
        evaluator = wb.distribute.CheckpointedEvaluator(rows, ["mae"], shared_folder(self) / "same")
        nudge(self.model.weights[0], 2)
        with self.assertSays("different weights"):
            evaluator.evaluate(self.model, 1)

    def test_the_chiefs_statistics_are_computed_with(self):
        model = prepared(layers.Normalization, lambda: layers.Dense(2))
        if WORKER == 0:
            model.layers[0].set_weights([X.mean(0) + 5, X.var(0), np.array(0)])
            model.layers[0].finalize_state()
        with self.assertSays("different weights"):
            outputs = model.predict(X, **QUIET)
        kernel = model.get_weights()[3]
        self.assertAllClose(outputs, (X - X.mean(0) - 5) / X.std(0) @ kernel, atol=1e-4)

    def test_the_evaluator_does_not_split_a_batch_whose_examples_affect_each_other(self):
        model = prepared(lambda: layers.Lambda(lambda x: (x - tf.reduce_mean(x, 0))[:, :2]))
        rows = tf.data.Dataset.from_tensors((X, Y))
        evaluator = wb.distribute.CheckpointedEvaluator(rows, ["mae"], shared_folder(self))
        expected = np.abs((X - X.mean(0))[:, :2] - Y).mean()
        self.assertAllClose(evaluator.evaluate(model, 1)["mae"], expected)

    def test_different_numbers_of_batches_are_refused(self):
        x, y = X[: 13 - WORKER], Y[: 13 - WORKER]
        for data in {"x": x, "y": y}, {"x": X, "y": Y, "validation_data": (x, y)}:
            with self.assertRaisesRegex(ValueError, r"different numbers of batches: \[4, 3"):
                self.model.fit(**data, **QUIET)
