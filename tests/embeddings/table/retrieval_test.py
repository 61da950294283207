"""`top_k`, against NumPy."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import weightbook as wb
from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import DynamicEmbedding, cluster_table
from weightbook.embeddings._table import retrieval


class RetrievalTest(support.TestCase):
    @parameterized.parameters((None, 0), (8, 0), (4, 9), (3, 9))
    @helpers.quick
    def test_it_is_exact_over_many_blocks(self, bits, octaves):
        keys, layer = np.arange(1000) * 2**40 - 7, DynamicEmbedding(7)
        layer.assign(
            keys, helpers.normal(1000, 7) * np.linspace(0, 1, 1000)[:, None] ** (9 * octaves)
        )
        layer = cluster_table(layer, bits) if bits else layer
        with mock.patch.object(retrieval, "BLOCK_SIZE", 1000):  # No other test has this width.
            self.assertTopK(layer, helpers.normal(2, 3, 7, seed=1), 5, keys)
            self.assertTopK(layer, helpers.normal(7, seed=2), 400, keys)

    def test_too_few_keys_leave_gaps(self):
        words, empty = DynamicEmbedding(1), DynamicEmbedding(1)
        words.assign(["a", "b"], [[1], [2]])
        scores, keys = words.top_k([[-1.0]], 3)
        self.assertAllEqual(scores, [[-1, -2, -np.inf]])
        self.assertAllEqual(keys, [[b"a", b"b", b""]])
        prints = tf.bitcast(tf.fingerprint(["a", "b"]), tf.int64).numpy().tolist()
        self.assertAllEqual(cluster_table(words).top_k([[-1.0]], 3)[1], keys)
        smaller = cluster_table(words, keep_strings=False)
        self.assertAllEqual(smaller.top_k([[-1.0]], 3)[1], [[*prints, -1]])
        with self.assertWarns(UserWarning):
            for layer in empty, cluster_table(empty):
                self.assertAllEqual(layer.top_k([[1.0]], 2)[1], [[-1, -1]])
        self.assertEqual(words.top_k(np.zeros((0, 1)), 3)[1].shape, (0, 3))

    @parameterized.parameters(([5, 6, 7],), (["a", "b", "c"],))
    def test_it_is_saved_and_exported_as_part_of_a_model(self, keys):
        users, items = DynamicEmbedding(2, name="user"), DynamicEmbedding(2, name="item")
        users.assign([1, 2], [[1, 0], [0, 1]])
        items.assign(keys, [[3, 1], [2, 2], [1, 3]])
        ids, folder = keras.Input((), dtype="int64"), helpers.temp_dir(self)
        # One layer is both looked up and searched.
        model = keras.Model(ids, items.top_k(users(users.top_k(users(ids), 1)[1][:, 0]), 2)[1])
        model.export(folder / "keras", verbose=False)
        with self.assertWarnsRegex(UserWarning, "no clustered weight"):
            wb.export.save_saved_model(model, folder / "ours")
        loaded = [tf.saved_model.load(folder / name) for name in ("keras", "ours")]
        expected = tf.constant([[keys[0], keys[1]], [keys[2], keys[1]]])
        for call in model, self.reloaded(model), *(each.serve for each in loaded):
            self.assertAllEqual(call(tf.constant([1, 2], tf.int64)), expected)

    @parameterized.product(clustered=[False, True], keys=[[5, 6, 7, 8], ["a", "b", "c", "d"]])
    def test_excluded_keys_are_passed_over(self, clustered, keys):
        (items := DynamicEmbedding(1, name="item")).assign(keys, [[4], [3], [2], [1]])
        items, (a, b, c, d) = cluster_table(items) if clustered else items, keys
        queries, gap = tf.constant([[1.0], [-1.0], [1.0]]), "" if isinstance(a, str) else -1
        seen = tf.ragged.constant([[a, c], [], [d, b, a, a]], items.input_dtype)
        expected = tf.constant([[b, d], [d, c], [c, gap]], items.input_dtype)
        scores, found = items.top_k(queries, 2, exclude=seen)
        self.assertAllEqual(scores, [[3, 1], [-1, -2], [2, -np.inf]])
        self.assertAllEqual(found, expected)
        self.assertAllEqual(items.top_k(queries, 2, exclude=seen.to_list())[1], expected)
        self.assertAllEqual(items.top_k(queries, 1, exclude=[a])[0], [[3], [-1], [3]])

        inputs = [keras.Input((1,)), keras.Input((None,), dtype=items.input_dtype)]
        model = keras.Model(inputs, items.top_k(inputs[0], 2, exclude=inputs[1])[1])
        model.export(folder := helpers.temp_dir(self), verbose=False)
        loaded = tf.saved_model.load(folder)
        for call in model, self.reloaded(model), loaded.serve:
            self.assertAllEqual(call([queries, seen.to_tensor(gap)]), expected)

    def test_bad_arguments(self):
        for queries, k, message in (
            ([[1.0]], 1, r"shape \[..., 2\]"),
            (tf.ones([1, 2], tf.int64), 1, "must be floats"),
            ([[1.0, 2.0]], 0, "k must be"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                DynamicEmbedding(2).top_k(queries, k)


if __name__ == "__main__":
    absltest.main()
