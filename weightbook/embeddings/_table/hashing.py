"""Turns ids into int64 keys, and keys into hashes and shard numbers.

Stored tables depend on these functions, so their results must never change.
"""

from typing import Any

import numpy as np
import tensorflow as tf

# The types of id that a table can be made for. Smaller integers count as int64.
KEY_DTYPES = "int64", "string"


def to_keys(ids: tf.Tensor) -> tf.Tensor:
    """The keys of a vector of ids. An integer is its own key, and a string's is its fingerprint."""
    if ids.dtype == tf.string:
        return tf.bitcast(tf.fingerprint(ids), tf.int64)
    return tf.cast(ids, tf.int64)


def shard_of(keys: Any, shards: int) -> tf.Tensor:
    """The shard of each key. Hashing first spreads regular keys, such as multiples of 2^32."""
    # Dropping a bit makes the hash a non-negative int64.
    hashes = tf.bitwise.right_shift(splitmix64(tf.convert_to_tensor(keys)), uint64(1))
    return tf.cast(tf.bitcast(hashes, tf.int64) % shards, tf.int32)


def splitmix64(keys: tf.Tensor, salt: int = 0) -> tf.Tensor:
    """SplitMix64's output for the state `key + salt`, as uint64. No two keys have the same hash."""
    x = tf.bitcast(keys, tf.uint64) + uint64(salt + 0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = xor_shift(x, shift) * uint64(factor)
    return xor_shift(x, 31)


def xor_shift(x: tf.Tensor, shift: int) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, uint64(shift)))


def uint64(value: int) -> tf.Tensor:
    return tf.constant(np.uint64(value % 2**64))
