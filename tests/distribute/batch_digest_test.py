"""The hashes by which workers notice that their batches differ."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests import helpers
from weightbook.distribute._training.guards.batches import BatchDigest


def digest(*batches):
    hashes = BatchDigest()
    for batch in batches:
        hashes.add(batch)
    return hashes.take()


@helpers.quick
class BatchDigestTest(helpers.TestCase):
    @parameterized.named_parameters(
        ("tensor", lambda n: tf.constant([n], tf.bfloat16)),
        ("array", lambda n: np.array([[n, 0], [0, 0]]).T),
        ("list", lambda n: [[1, n]]),
        ("dict", lambda n: {"a": None, "b": (tf.zeros([0]), tf.constant(n))}),
        ("strings", lambda n: tf.constant(["a", "b" * n])),
        ("ragged", lambda n: tf.RaggedTensor.from_row_lengths([1, 2, 3], [n, 3 - n])),
        ("sparse", lambda n: tf.SparseTensor([[0, n]], [1.0], [1, 3])),
    )
    def test_it_depends_on_the_values_alone(self, make):
        self.assertEqual(digest((make(1),)), digest((make(1),)))
        self.assertNotEqual(digest((make(1),))[0], digest((make(2),))[0])
        inputs, labels = np.equal(digest((0, make(1))), digest((0, make(2))))
        self.assertEqual((inputs, labels), (True, False))

    def test_the_sample_of_a_large_batch_reaches_every_column(self):
        rng = np.random.default_rng(0)
        for rows, columns in rng.choice([16, 64, 100, 128], (20, 2)) * [32, 1]:
            same = np.zeros((rows, columns), "float32")
            other = same + (np.arange(columns) == rng.integers(columns))
            self.assertNotEqual(digest(same), digest(other.astype("float32")))

    def test_it_covers_every_batch_in_order(self):
        first, second = np.zeros(2), np.ones(2)
        self.assertNotEqual(digest(first, second), digest(second, first))


if __name__ == "__main__":
    tf.test.main()
