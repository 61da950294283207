"""Rounds updated rows to half floats without losing small steps.

A step is often less than the distance between two half floats, so rounding to the nearest would
undo it. Rounding up or down at random, in proportion, keeps it on average.
"""

import ml_dtypes
import tensorflow as tf

from weightbook.embeddings._table import hashing, initial_rows

_EXPONENT_OF_FLOAT32 = 0x7F800000


def round_rows(rows: tf.Tensor, dtype: tf.DType, keys: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    """The noise is a hash of the key and the step, so it is the same on any number of workers."""
    if dtype.size > 2:
        return tf.cast(rows, dtype)
    rows, limits = tf.cast(rows, tf.float32), ml_dtypes.finfo(dtype.as_numpy_dtype)
    powers_of_two = tf.bitcast(tf.bitcast(rows, tf.int32) & _EXPONENT_OF_FLOAT32, tf.float32)
    # TensorFlow takes anything below the smallest normal float32 for zero.
    least = max(float(limits.smallest_subnormal), float(ml_dtypes.finfo("float32").tiny))
    spacing = tf.maximum(powers_of_two * float(limits.eps), least)
    hashes = hashing.splitmix64(keys, hashing.splitmix64(step))
    below = tf.floor(rows / spacing)
    goes_up = initial_rows.uniform(hashes, rows.shape[1], tf.float32) < rows / spacing - below
    return tf.cast((below + tf.cast(goes_up, tf.float32)) * spacing, dtype)
