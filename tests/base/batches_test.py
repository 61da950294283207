"""`slice_batch`."""

import numpy as np
import tensorflow as tf

from tests import helpers
from weightbook._base.batches import slice_batch

X = np.arange(10, dtype="float32").reshape(5, 2)


@helpers.quick
class SliceBatchTest(helpers.TestCase):
    def test_every_kind_of_value_is_sliced_and_the_end_may_be_too_large(self):
        ragged = tf.ragged.constant([[0], [], [1], [2, 3], [4]])
        batch = {"array": X, "ragged": ragged, "sparse": tf.sparse.from_dense(X)}
        rows, nothing, scalar = slice_batch((batch, None, tf.constant(7)), 3, 9)
        self.assertIsInstance(rows["array"], np.ndarray)
        self.assertAllEqual(rows["array"], X[3:])
        self.assertAllEqual(rows["ragged"], [[2, 3], [4]])
        self.assertAllEqual(tf.sparse.to_dense(rows["sparse"]), X[3:])
        self.assertEqual(rows["sparse"].shape, (2, 2))
        self.assertIsNone(nothing)
        self.assertEqual(scalar, 7)

    def test_in_a_graph_the_bounds_may_be_tensors_and_the_other_axes_stay_known(self):
        @tf.function(input_signature=[tf.SparseTensorSpec([None, 2]), tf.TensorSpec([], "int32")])
        def two_rows(batch, start):
            rows = slice_batch(batch, start, start + 2)
            self.assertEqual(rows.shape.as_list(), [None, 2])
            return tf.sparse.to_dense(rows)

        self.assertAllEqual(two_rows(tf.sparse.from_dense(X), 1), X[1:3])


if __name__ == "__main__":
    tf.test.main()
