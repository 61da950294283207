"""Turning a user's data into batches."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

from tests import helpers
from tests.export import preprocessor_test
from weightbook import _data
from weightbook._data import batching

X = helpers.normal(128, 48)


def dense_model():
    return helpers.sequential((48,), layers.Dense(2))


class Preprocessing(keras.Sequential):
    """Like a keras-hub task, which takes raw inputs in `predict` but not in a call."""

    preprocessor = "halves"

    def preprocess_samples(self, x, y=None, sample_weight=None):
        return keras.utils.pack_x_y_sample_weight(x / 2, y, sample_weight)


def for_file(model, given, signature=None):
    """What an exporter makes of calibration_data."""
    signature = _data.signature_of(model, signature)
    return batching.signature_batches(
        signature, batching.calibration_inputs(model, given, signature)
    )


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, i):
        return X[64 * i : 64 * i + 64], np.zeros(64)


@helpers.quick
class CalibrationBatchesTest(helpers.TestCase):
    @parameterized.named_parameters(
        ("float64", lambda: X.astype("float64")),
        ("tensor", lambda: tf.constant(X)),
        ("list", lambda: [X]),
        ("with_labels", lambda: (X, np.zeros(128))),
        ("dataset", lambda: tf.data.Dataset.from_tensor_slices((X, X[:, 0])).batch(50)),
        ("py_dataset", Batches),
        ("generator", lambda: ((x,) for x in np.split(X, 4))),
    )
    def test_each_form_of_data_gives_the_same_inputs(self, make):
        batches = batching.calibration_batches(dense_model(), make(), None)
        self.assertAllEqual(np.concatenate(keras.tree.flatten(batches)), X)
        self.assertGreaterEqual(len(batches), 8)

    def test_endless_data_is_cut(self):
        endless = tf.data.Dataset.from_tensors(X[:100]).repeat()
        self.assertEqual(
            sum(map(len, batching.calibration_batches(dense_model(), endless, 100))), 4096
        )

    def test_a_pair_is_both_inputs_of_a_model_with_a_fixed_batch(self):
        inputs = [keras.Input((48,), batch_size=50) for _ in range(2)]
        model = keras.Model(
            inputs, keras.ops.reshape(layers.Dense(2)(inputs[0] - inputs[1]), (100,))
        )
        batches = batching.calibration_batches(model, (X, -X), None)
        self.assertAllEqual(batches, [(X[:50], -X[:50]), (X[50:100], -X[50:100])])

    def test_the_batch_that_built_a_model_does_not_fix_its_batch_size(self):
        model = keras.Sequential([layers.Dense(2)])
        model(X[:100])
        self.assertLen(batching.calibration_batches(model, X, None), 8)


@helpers.quick
class OneMeaningTest(helpers.TestCase):
    """`compress` and the exporters read the same inputs from the same calibration_data."""

    def assertBothRead(self, model, given, *expected):
        for batches in (
            batching.calibration_batches(model, given, None),
            [list(batch.values()) for batch in for_file(model, given)],
        ):
            parts = zip(*map(keras.tree.flatten, batches), strict=True)
            for found, wanted in zip(parts, expected, strict=True):
                found = np.concatenate(found)
                if found.dtype.kind == "f":
                    self.assertAllClose(found, wanted)
                else:
                    self.assertAllEqual(found, wanted)

    def test_labels_and_weights_are_left_out(self):
        model, y = dense_model(), np.zeros(128)
        for given in (X, y), (X, y, y), (pd.DataFrame(X), pd.Series(y)):
            self.assertBothRead(model, given, X)

    @parameterized.parameters("array", "sparse", "dataset", "generator", "list")
    def test_sorted_data_is_sampled_throughout(self, kind):
        x = np.arange(1, 20_001, dtype="float32")[:, None] * np.ones(48, "float32")
        parts = np.split(x, 625)
        make = {
            "array": lambda: x,
            "sparse": lambda: tf.sparse.from_dense(x),
            "dataset": lambda: tf.data.Dataset.from_tensor_slices(x).batch(32),
            "generator": lambda: iter(parts),
            "list": lambda: batching._ListDataset(parts),
        }[kind]
        found = np.concatenate(
            list(map(batching._dense, batching.calibration_inputs(dense_model(), make())))
        )
        self.assertAllEqual(found, x[found[:, 0].astype(int) - 1])
        self.assertAllGreater(np.diff(found[:, 0]), 0)
        self.assertAllClose(np.histogram(found[:, 0], 4, (0, 20_000))[0], [1024] * 4, rtol=0.3)
        if kind == "array":
            self.assertBothRead(dense_model(), x, found)

    def test_a_stateful_model_gets_its_inputs_in_a_row_and_at_its_own_size(self):
        rnn, x = layers.SimpleRNN(2, stateful=True), helpers.normal(4200, 3, 2)
        model = keras.Sequential([keras.Input(batch_shape=(1, 3, 2)), rnn])
        self.assertAllEqual(np.stack(batching.calibration_batches(model, x, None)), x[:4096, None])

    def test_names_ranks_and_types_are_matched(self):
        z, a = keras.Input((48,), name="z"), keras.Input((1,), dtype="int64", name="a")
        model, ids = keras.Model([z, a], [z + 1, a + 1]), 2**40 + np.arange(128)
        self.assertBothRead(model, {"a": ids * 1.0, "z": X, "more": X}, X, ids[:, None])

    def test_images_go_through_a_preprocessor_once(self):
        pixels = np.random.default_rng(0).integers(256, size=(8, 4, 4, 3), dtype="uint8")
        for scale, offset in (1 / 255, 0), (1 / 58, -2.1), (1, -120):
            x = keras.Input((4, 4, 3))
            model = preprocessor_test.Task(x, layers.Dense(2)(x))
            model.preprocessor = layers.Rescaling(scale, offset)
            scaled = np.asarray(model.preprocessor(pixels))
            for given in pixels, (pixels * 1.0, np.zeros(8)), scaled:
                self.assertBothRead(model, given, scaled)

    def test_text_goes_through_a_preprocessor_once(self):
        model, texts = preprocessor_test.text_task(), preprocessor_test.TEXTS
        ids = np.asarray(model.preprocessor(texts))
        for given in texts, (np.array(texts), np.zeros(3)), pd.DataFrame({"text": texts}), ids:
            self.assertBothRead(model, given, ids)


@helpers.quick
class OtherBatchesTest(helpers.TestCase):
    def test_sparse_inputs_stay_with_their_labels(self):
        x = np.maximum(X[:10], 0)
        model = keras.Sequential([keras.Input((48,), sparse=True), layers.Dense(2)])
        batches = list(
            batching.evaluation_batches(model, tf.sparse.from_dense(x), np.arange(10), 4)
        )
        self.assertEqual([len(y) for _, y, _ in batches], [4, 4, 2])
        for inputs, labels, _ in batches:
            self.assertAllEqual(tf.sparse.to_dense(inputs), x[labels])

    def test_fit_gets_a_stream_as_the_preprocessor_leaves_it(self):
        model = Preprocessing([keras.Input((48,)), layers.Dense(2)])
        arguments, batches = batching.fit_arguments(model, Batches(), None)
        self.assertAllEqual(np.concatenate(list(batches)), X / 2)
        self.assertAllEqual(np.concatenate([arguments["x"][i][0] for i in range(2)]), X / 2)

    def test_a_signature_gets_whole_batches_by_name_and_of_its_types(self):
        model = keras.Sequential()
        signature = [[tf.TensorSpec([3, 48], name="z"), tf.TensorSpec([3], "int32", name="a")]]
        batches = for_file(model, {"a": np.arange(7), "z": X[:7].astype("f8")}, signature)
        self.assertAllEqual([batch["a"] for batch in batches], [[0, 1, 2], [3, 4, 5]])
        self.assertAllEqual(batches[1]["z"], X[3:6])
        self.assertEqual([array.dtype for array in batches[0].values()], ["float32", "int32"])
        for bad, message in [
            ([X[:2], np.arange(2)], "must fill a batch of 3"),
            ([X[:, :5], np.arange(128)], r"a batch for each input \(z \(3, 48\), a"),
            ({"b": X, "c": X[:, 0]}, "an array for each input: z, a. It has b, c"),
            ([X, X[:, 0]], "where the input a takes int32"),
            ([X, np.arange(128) + 2**31], "holds 2147483648, where the input a takes int32"),
            ([X * np.nan, np.arange(128)], "holds NaN"),
            (tf.data.Dataset.range(3), "must be arrays with the batch first"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                for_file(model, bad, signature)


if __name__ == "__main__":
    tf.test.main()
