"""Stores indices in 64-bit words, so that a variable can hold them on any device.

MultiWorkerMirroredStrategy cannot create a uint8 variable, and TensorFlow keeps
an int32 variable in host memory. int64 has neither problem, and converting to it
is a bitcast, which copies nothing.
"""

import math
from collections.abc import Sequence

import tensorflow as tf


def word_count(size: int, dtype: tf.DType) -> int:
    """The number of words that hold `size` indices of this type."""
    return -(-size * dtype.size // 8)


def to_words(indices: tf.Tensor) -> tf.Tensor:
    """Packs indices in row-major order, filling the last word with zeros."""
    per_word = 8 // indices.dtype.size
    flat = tf.reshape(indices, [-1])
    if spare := -flat.shape[0] % per_word:
        flat = tf.concat([flat, tf.zeros([spare], flat.dtype)], 0)
    return tf.bitcast(tf.reshape(flat, [-1, per_word]), tf.int64)


def from_words(words: tf.Tensor, shape: Sequence[int], dtype: tf.DType) -> tf.Tensor:
    """Undoes `to_words`."""
    return tf.reshape(tf.reshape(tf.bitcast(words, dtype), [-1])[: math.prod(shape)], shape)
