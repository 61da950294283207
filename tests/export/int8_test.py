"""Files with integer activations: `encoding="int8"`, and `"micro"` with its lookup tables."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.export import runtimes
from tests.helpers import normal, sequential
from weightbook.cli import _fashion
from weightbook.export import save_litert
from weightbook.export._runtime import matrices, rounding


def tabular():
    """Its features have sizes from 0.001 to 1,000."""
    x = (normal(300, 12) + 3) * np.logspace(-3, 3, 12, dtype="float32")
    scale = layers.Normalization(name="normalization")
    scale.adapt(x)
    return wb.cluster_weights(
        sequential((12,), scale, layers.Dense(64, "relu"), layers.Dense(4)), 16
    ), x


class Int8Test(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.path = helpers.temp_dir(self) / "model.tflite"

    def assertInIntegerKernels(self, model):
        keys = wb.clustering.codebooks(model)
        runtimes.assert_compressed(self, self.path, keys, integer=keys)

    def test_it_is_more_accurate_than_stock_int8_of_the_same_model(self):
        rng, stack = np.random.default_rng(0), []
        for _ in range(4):  # With heavy tails, as trained kernels have.
            draw = lambda shape, dtype: rng.standard_t(4, shape) / 30  # noqa: E731
            stack += [layers.Conv2D(96, 3, padding="same", kernel_initializer=draw)]
            stack += [layers.BatchNormalization(momentum=0.0), layers.ReLU()]
        model = sequential((5, 5, 3), *stack, layers.GlobalAveragePooling2D(), layers.Dense(10))
        x, new = normal(100, 5, 5, 3), normal(50, 5, 5, 3, seed=1)
        model(x, training=True)
        clustered = wb.cluster_weights(model, 16, in_place=True)
        save_litert(clustered, self.path, encoding="int8", calibration_data=x, check=False)
        self.assertInIntegerKernels(clustered)
        ours = runtimes.error(runtimes.run_litert(self.path, new)[0], clustered(new))

        wb.export.save_saved_model(clustered, saved := self.path.parent / "saved")
        stock = tf.lite.TFLiteConverter.from_saved_model(str(saved), ["serving_default"])
        stock.optimizations = [tf.lite.Optimize.DEFAULT]
        stock.representative_dataset = lambda: ([row[None]] for row in x)
        self.path.write_bytes(stock.convert())
        theirs = runtimes.error(runtimes.run_litert(self.path, new)[0], clustered(new))
        self.assertLess(ours, min(0.06, theirs / 2))

    @parameterized.parameters("int8", "micro")
    def test_features_of_different_sizes_are_normalized_in_floats(self, encoding):
        if encoding == "micro":
            runtimes.skip_without_micro(self)
        clustered, x = tabular()
        with self.assertWarnsRegex(
            UserWarning, "compute in floats, which is slower: normalization.$"
        ):
            save_litert(clustered, self.path, encoding=encoding, calibration_data=x)
        self.assertInIntegerKernels(clustered)
        run = runtimes.run_micro if encoding == "micro" else lambda *a: runtimes.run_litert(*a)[0]
        self.assertLess(runtimes.error(run(self.path, x), clustered(x)), 0.04)

    def test_int8_inputs_cannot_hold_such_features(self):
        clustered, x = tabular()
        with self.assertRaisesRegex(ValueError, "differs from the model.*leave out int8_io"):
            save_litert(clustered, self.path, encoding="int8", calibration_data=x, int8_io=True)
        self.assertFalse(self.path.exists())

    def test_an_lstm_on_which_the_converter_crashes(self):
        clustered = wb.cluster_weights(sequential((6, 8), layers.LSTM(64), layers.Dense(4)), 16)
        x = normal(20, 6, 8)
        batches = tf.data.Dataset.from_tensor_slices((x, np.zeros(20))).batch(7).repeat()
        report = save_litert(clustered, self.path, encoding="int8", calibration_data=batches)
        self.assertInIntegerKernels(clustered)
        self.assertLess(runtimes.error(runtimes.run_litert(self.path, x)[0], clustered(x)), 0.05)
        self.assertLess(report.file_bytes, 2 * wb.strip_clustering(clustered).count_params())

    @helpers.quick
    def test_rounding_keeps_clusters_and_zeros_and_cancels_each_channels_error(self):
        model = sequential((500,), layers.Dense(40))
        model.weights[0].assign(normal(500, 40) * (normal(500, 40, seed=1) > 0))
        clustered = wb.cluster_weights(model, 8, preserve_sparsity=True)
        (book,) = wb.clustering.codebooks(clustered).values()
        matrix = matrices.Matrix(None, matrices.rearranged(book, np.transpose))
        values, rounded = book.dense(), rounding.to_int8(matrix, 127, 2)
        steps = np.abs(values).max(0) / 127
        plain = np.rint(values / steps) * steps
        drift, plain_drift = (
            np.abs((w - values).sum(0)).mean() for w in (rounded.values().T, plain)
        )
        self.assertLess(drift, plain_drift / 5)
        self.assertAllEqual(rounded.integers.T == 0, values == 0)
        self.assertEqual({len(np.unique(channel)) for channel in rounded.integers}, {8})
        self.assertLen(np.unique(rounded.integers), 8)
        self.assertBetween(np.abs(rounded.integers).max(), 100, 127)


class MicroTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.path = helpers.temp_dir(self) / "model.tflite"
        runtimes.skip_without_micro(self)
        self.x = _fashion.load()[1][0][:60]

    def test_the_arena_is_reported_and_smaller_than_the_largest_weight(self):
        clustered = wb.cluster_weights(_fashion.cnn(), 8)
        report = save_litert(clustered, self.path, encoding="micro", calibration_data=self.x)
        outputs = runtimes.run_micro(self.path, self.x, report.arena_bytes + 16)
        self.assertLess(runtimes.error(outputs, clustered(self.x)), 0.04)
        with self.assertRaises(RuntimeError):
            runtimes.run_micro(self.path, self.x, report.arena_bytes - 1000)
        self.assertLess(report.arena_bytes, 0.6 * 800 * 128)
        self.assertLess(report.file_bytes, 3.7 / 8 * _fashion.cnn().count_params())

    def test_tables_by_channel_many_parts_and_a_batch_norm_of_both_signs(self):
        norm = layers.BatchNormalization(gamma_initializer="random_normal")
        stack = layers.Conv2D(20, 9, 3), norm, layers.Flatten(), layers.Dense(400, name="wide")
        model = sequential((28, 28, 1), *stack)
        clustered = wb.cluster_weights(model, 4, overrides={"wide": {"cluster_per_channel": True}})
        report = save_litert(clustered, self.path, encoding="micro", calibration_data=self.x)
        self.assertLess(
            runtimes.error(runtimes.run_micro(self.path, self.x), clustered(self.x)), 0.04
        )
        self.assertLess(report.file_bytes, 2.5 / 8 * model.count_params())

    def test_target_bytes_bounds_the_file(self):
        small = wb.compress(
            _fashion.cnn(),
            target_bytes=40_000,
            runtime="micro",
            calibration_data=self.x,
            tuning_steps=3,
        )
        report = save_litert(small, self.path, encoding="micro", calibration_data=self.x)
        self.assertBetween(report.file_bytes, 34_000, 40_000)
        self.assertLess(runtimes.error(runtimes.run_micro(self.path, self.x), small(self.x)), 0.04)


if __name__ == "__main__":
    tf.test.main()
