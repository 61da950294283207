"""Fails if TensorFlow changes the seed that it uses while none is set."""

import tensorflow as tf

from tests import helpers
from weightbook._compat import tf_random


@helpers.quick
class TfRandomTest(helpers.TestCase):
    def test_has_global_seed(self):
        tf.random.set_seed(None)
        self.assertFalse(tf_random.has_global_seed())
        tf.random.set_seed(0)
        self.assertTrue(tf_random.has_global_seed())


if __name__ == "__main__":
    tf.test.main()
