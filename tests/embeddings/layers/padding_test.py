"""`padding_id`: zero rows, combiners and masks."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import DynamicEmbedding, cluster_table


class PaddingTest(support.TestCase):
    @parameterized.product(combiner=["sum", "mean", "sqrtn"], padding_id=[-1, ""])
    def test_a_padded_batch_equals_a_ragged_one(self, combiner, padding_id):
        bags = [[3, 1, 3], [], [7]] if padding_id else [["a", "b", "a"], [], ["c"]]
        ragged, weights = tf.ragged.constant(bags), tf.ragged.constant([[1, 2, 3.0], [], [4.0]])
        padded, plain = (
            DynamicEmbedding(2, combiner=combiner, padding_id=each, name="a")
            for each in (padding_id, None)
        )
        dense = ragged.to_tensor(padding_id)
        support.step(padded, support.sgd(), dense)
        support.step(plain, support.sgd(), ragged)
        self.assertSameTable(padded, plain, tolerance=1e-6)
        for layer in padded, cluster_table(padded):
            self.assertAllClose(layer(dense), plain(ragged))
            self.assertAllClose(layer(dense, weights.to_tensor(9.0)), plain(ragged, weights))
            self.assertIsNone(layer.compute_mask(dense))

    @parameterized.parameters((0, [5, 6]), ("", ["a", "b"]))
    def test_later_layers_get_a_mask(self, padding_id, ids):
        table = DynamicEmbedding(3, padding_id=padding_id)
        pooling = keras.layers.GlobalAveragePooling1D()
        model = helpers.sequential((None,), table, pooling, dtype=table.key_dtype)
        x, expected = tf.constant([[*ids, padding_id]]), np.mean(table([ids]), 1)
        self.assertAllEqual(table(x)[0, 2], [0, 0, 0])
        for each in model, tf.function(model), self.reloaded(model), cluster_table(model):
            self.assertAllClose(each(x), expected)

    def test_an_export_that_guesses_the_type_of_the_ids_keeps_the_mask(self):
        class Model(keras.Model):
            def __init__(self):
                super().__init__()
                self.table = DynamicEmbedding(2, padding_id=0)
                self.pooling = keras.layers.GlobalAveragePooling1D()

            def call(self, x):
                return self.pooling(self.table(x))

        expected = (model := Model())(np.array([[5, 0]]))
        tf.saved_model.save(model, folder := helpers.temp_dir(self))
        loaded = tf.saved_model.load(folder)
        (found,) = loaded.signatures["serving_default"](tf.constant([[5.0, 0.0]])).values()
        self.assertAllClose(found, expected)
        self.assertAllEqual(model.table.top_k([[1.0, 0.0]], 1)[1], [[-1]])

    def test_a_sequence_of_bags_masks_the_empty_ones(self):
        table = DynamicEmbedding(1, padding_id=0, combiner="sum")
        self.assertAllEqual(table.compute_mask(tf.constant([[[1, 0], [0, 0]]])), [[True, False]])

    def test_it_is_never_stored(self):
        plain, padded = DynamicEmbedding(1), DynamicEmbedding(1, padding_id=0)
        plain.assign([0, 1], [[5], [6]])
        with self.assertRaisesRegex(ValueError, "0 is the padding_id"):
            padded.assign([0, 1], [[5], [6]])
        padded.set_weights(plain.get_weights())
        self.assertEqual(padded.items()[0].tolist(), [1])


if __name__ == "__main__":
    absltest.main()
