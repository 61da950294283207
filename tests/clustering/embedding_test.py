"""A clustered embedding touches only the rows that a batch looks up."""

from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.helpers import normal, sequential
from weightbook.clustering import codebooks
from weightbook.kernels._xla import nearest


class EmbeddingTest(helpers.TestCase):
    @parameterized.parameters(False, True)
    def test_a_call_searches_only_the_rows_that_it_needs(self, training):
        clustered = wb.cluster_weights(
            sequential((3,), layers.Embedding(5000, 8), dtype="int32"), 4, preserve_sparsity=True
        )
        ids = np.array([[1, 4999, 1], [7, 0, -1]])
        (book,) = codebooks(clustered).values()
        with mock.patch.object(nearest, "snap", wraps=nearest.snap) as snap:
            self.assertAllEqual(clustered(ids, training=training), book.dense()[ids])
            traced = tf.function(lambda: clustered(ids, training=training)).get_concrete_function()
            self.assertAllEqual(traced(), book.dense()[ids])
        self.assertEqual([call.args[0].shape for call in snap.call_args_list], [(1, 1, 6 * 8)] * 2)
        # No variable is read whole, but for the centroids.
        reads = [op for op in traced.graph.get_operations() if op.type == "ReadVariableOp"]
        self.assertEqual({tuple(op.outputs[0].shape) for op in reads}, {(3,)})

    @parameterized.parameters(
        (8, 4, "eager"), (3, 4, "function"), (10, 4, "jit"), (3, 300, "eager"), (5, 4, "stateless")
    )
    def test_training_stores_the_indices_of_its_rows_and_of_few_others(self, width, k, mode):
        source = sequential((3,), layers.Embedding(131, width), dtype="int32")
        clustered, ids = wb.cluster_weights(source, k), tf.constant([[2, 130, 2], [3, 41, 3]])
        (book,), (stored,) = codebooks(clustered).values(), helpers.named(clustered, "indices")
        stored.assign(np.full(stored.shape, -1))
        if mode == "stateless":
            state = [
                [variable.value + 0 for variable in variables]
                for variables in (clustered.trainable_variables, clustered.non_trainable_variables)
            ]
            (words,) = clustered.stateless_call(*state, ids, training=True)[1]
        else:
            call = (
                clustered if mode == "eager" else tf.function(clustered, jit_compile=mode == "jit")
            )
            call(ids, training=True)
            words = stored
        found = words.numpy().view(book.indices.dtype)[: 131 * width].reshape(131, width)
        written = np.flatnonzero((found < k).any(1))
        self.assertAllEqual(found[written], book.indices[written])
        # Rows that share a word of eight bytes are written together.
        self.assertContainsSubset([2, 3, 41, 130], written)
        self.assertContainsSubset(written // 8, [0, 5, 16])

    @parameterized.product(
        per_channel=[False, True], aggregation=["sum", "avg"], sparse=[False, True]
    )
    def test_a_lookup_has_the_gradients_of_a_product(self, per_channel, aggregation, sparse):
        class Product(layers.Embedding):
            def call(self, ids):
                return tf.one_hot(ids, 10) @ self.embeddings

        results = []
        for cls in layers.Embedding, Product:
            source = sequential((4,), cls(10, 9), dtype="int32")
            source.weights[0].assign(np.maximum(normal(10, 9), 0))
            clustered = wb.cluster_weights(
                source,
                3,
                preserve_sparsity=sparse,
                cluster_per_channel=per_channel,
                cluster_gradient_aggregation=aggregation,
            )
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(clustered(np.array([[1, 2, 2, 7]]), training=True)))
            results.append(tape.gradient(loss, clustered.trainable_weights))
        self.assertIsInstance(results[0][1], tf.IndexedSlices)
        self.assertAllClose(*(list(map(tf.convert_to_tensor, r)) for r in results))

    def test_ragged_ids(self):
        embedding = wb.cluster_weights(layers.Embedding(10, 9), 3)
        rows = embedding(tf.ragged.constant([[1, 2], [3]]))
        self.assertAllEqual(rows.flat_values, codebooks(embedding)["embeddings"].dense()[1:4])


if __name__ == "__main__":
    tf.test.main()
