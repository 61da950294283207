"""Finds out whether TensorFlow's global seed is set, which no public function tells."""

import tensorflow as tf

# What TensorFlow uses in place of the global seed while none is set.
_DEFAULT_GLOBAL_SEED = 87654321


def has_global_seed() -> bool:
    return tf.compat.v1.get_seed(1) != (_DEFAULT_GLOBAL_SEED, 1)
