"""The embedding gathers, on the XLA path."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests import helpers
from weightbook import kernels

TABLE = helpers.normal(7, 3)


class EmbeddingTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.product(source=["tensor", "variable", "growing"], mode=["eager", "graph", "jit"])
    @helpers.quick
    def test_rows_and_their_gradient(self, source, mode):
        shape = [None, 3] if source == "growing" else None
        table = tf.constant(TABLE) if source == "tensor" else tf.Variable(TABLE, shape=shape)

        def step(ids):
            with tf.GradientTape() as tape:
                if source == "tensor":
                    tape.watch(table)
                rows = kernels.embedding_gather(table, ids)
                loss = tf.reduce_sum(rows * [1, 2, 3])
            gradient = tape.gradient(loss, table)
            self.assertIsInstance(gradient, tf.IndexedSlices)
            return rows, tf.math.unsorted_segment_sum(gradient.values, gradient.indices, 7)

        if mode != "eager":
            step = tf.function(step, [tf.TensorSpec([None, 2], "int32")], jit_compile=mode == "jit")
        rows, gradient = step(tf.constant([[6, -1], [6, 7], [2, 2**31 - 1]]))
        self.assertAllEqual(rows, np.stack([TABLE[[6, 6, 2]], np.zeros((3, 3))], 1))
        self.assertAllEqual(gradient, np.outer([0, 0, 1, 0, 0, 0, 2], [1, 2, 3]))

    @helpers.quick
    def test_a_variable_that_has_no_rows_yet(self):
        table = tf.Variable(TABLE[:0], shape=[None, 3])
        self.assertAllEqual(kernels.embedding_gather(table, [0, 5]), np.zeros((2, 3)))

    @parameterized.parameters(range(1, 17))
    def test_packed_rows_are_the_dense_rows(self, bits):
        rng = np.random.default_rng(bits)
        k, width, axis = (
            2**bits - (bits % 2 and bits > 1),
            rng.integers(1, 20),
            (None, 0, -1)[bits % 3],
        )
        indices = rng.integers(k, size=(5, width))
        centroids = helpers.normal(*([] if axis is None else [indices.shape[axis]]), k)
        dense = (
            centroids[indices] if axis is None else centroids[np.indices((5, width))[axis], indices]
        )
        packed = kernels.pack_rows(indices, k)
        self.assertEqual(packed.shape, (5, -(-width * bits // 8)))

        def gather(ids):
            return kernels.packed_embedding_gather(packed, centroids, ids, width, axis)

        ids = rng.integers(-1, 6, 20_000 if bits in (3, 4, 5) else 9)
        expected = np.vstack([dense, np.zeros(width)])[ids]
        self.assertAllEqual(gather(ids), expected)
        self.assertAllEqual(tf.function(gather, [tf.TensorSpec([None], "int64")])(ids), expected)

    @parameterized.parameters(
        (kernels.embedding_gather, (TABLE[0], [0]), "matrix of known width"),
        (kernels.embedding_gather, (TABLE, [0.5]), "ids must be integers"),
        (kernels.packed_embedding_gather, (np.uint8([[1]]), [0.0, 1.0], [0], 9), "with 2 columns"),
        (kernels.packed_embedding_gather, (np.uint8([[1]]), [0.0], [0], 1, 2), "axis must be"),
        (kernels.packed_embedding_gather, (np.uint8([[1]]), [0.0], [0], 2, 1), r"shape \[2, k\]"),
        (kernels.pack_rows, ([[4]], 4), "from 0 to 3"),
        (kernels.pack_rows, ([1], 4), "matrix of integers"),
        (kernels.pack_rows, ([[1]], 2**17), "number_of_clusters must be"),
    )
    @helpers.quick
    def test_bad_arguments(self, function, arguments, message):
        with self.assertRaisesRegex(ValueError, message):
            function(*arguments)


if __name__ == "__main__":
    tf.test.main()
