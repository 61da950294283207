"""Turns ids into int64 keys, and keys into hashes and shard numbers.

Stored tables depend on these functions, so their results must never change.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._base.flags import Flag
from weightbook.embeddings._table.host import eagerly_on_host

# The types of id that a table can be made for. Smaller integers count as int64.
KEY_DTYPES = "int64", "string"

# An exporter sets this, so that lookups use only the ops that LiteRT and ONNX both have.
basic_ops = Flag("basic_ops")


def to_keys(ids: tf.Tensor) -> tf.Tensor:
    """The keys of a vector of ids. An integer is its own key, and a string's is its fingerprint."""
    if ids.dtype == tf.string:
        return tf.bitcast(tf.fingerprint(ids), tf.int64)
    return tf.cast(ids, tf.int64)


def to_key_array(ids: Any) -> np.ndarray:
    """`to_keys` in NumPy, even while a function is being traced."""
    with eagerly_on_host():
        return to_keys(tf.convert_to_tensor(ids)).numpy()


def shard_of(keys: Any, shards: int) -> tf.Tensor:
    """The shard of each key. Hashing first spreads regular keys, such as multiples of 2^32."""
    # Dropping a bit makes the hash a non-negative int64.
    return tf.cast(top_bits(splitmix64(tf.convert_to_tensor(keys)), 63) % shards, tf.int32)


def splitmix64(keys: tf.Tensor, salt: Any = 0) -> tf.Tensor:
    """SplitMix64's output for the state `key + salt`. No two keys have the same hash."""
    x = _as_hash(keys) + _as_hash(salt) + constant(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = xor_shift(x, shift) * constant(factor)
    return xor_shift(x, 31)


def xor_shift(x: tf.Tensor, shift: int) -> tf.Tensor:
    if not basic_ops.is_set():
        return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, constant(shift)))
    return tf.bitcast(_halves(x) ^ _halves(top_bits(x, 64 - shift)), tf.int64)


def top_bits(x: tf.Tensor, bits: int) -> tf.Tensor:
    """The first bits of a hash, as an int64."""
    shift = 64 - bits
    if not basic_ops.is_set():
        return tf.bitcast(tf.bitwise.right_shift(x, constant(shift)), tf.int64)

    def shifted_half(half: tf.Tensor, by: int) -> tf.Tensor:
        # It takes two divisions, because 2^31 is no int32.
        half = half // 2 ** (by // 2) // 2 ** (by - by // 2) if by else half
        return tf.cast(half, tf.int64) % 2 ** (32 - by)

    low, high = tf.unstack(_halves(x), num=2, axis=-1)
    if shift >= 32:
        return shifted_half(high, shift - 32)
    return shifted_half(high, 0) * 2 ** (32 - shift) + shifted_half(low, shift)


def constant(value: Any) -> np.ndarray:
    """An integer, or an array of them, in the type of a hash.

    That is uint64. The basic ops have only int64, whose sums and products have the same bits.
    """
    array = np.asarray(value % 2**64 if isinstance(value, int) else value, np.uint64)
    return array.view(np.int64) if basic_ops.is_set() else array


def _as_hash(x: Any) -> Any:
    if not tf.is_tensor(x):
        return constant(x)
    return x if basic_ops.is_set() or x.dtype == tf.uint64 else tf.bitcast(x, tf.uint64)


def _halves(x: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(x, tf.int32)
