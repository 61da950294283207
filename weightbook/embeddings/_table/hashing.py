"""Turns ids into int64 keys, and keys into hashes and shard numbers.

Stored tables depend on these functions, so their results must never change.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

# The types of id that a table can be made for. Smaller integers count as int64.
KEY_DTYPES = "int64", "string"

_basic_ops = contextvars.ContextVar("basic_ops", default=False)


def to_keys(ids: tf.Tensor) -> tf.Tensor:
    """The keys of a vector of ids. An integer is its own key, and a string's is its fingerprint."""
    if ids.dtype == tf.string:
        return tf.bitcast(tf.fingerprint(ids), tf.int64)
    return tf.cast(ids, tf.int64)


def shard_of(keys: Any, shards: int) -> tf.Tensor:
    """The shard of each key. Hashing first spreads regular keys, such as multiples of 2^32."""
    # Dropping a bit makes the hash non-negative.
    return tf.cast(shift_right(splitmix64(tf.convert_to_tensor(keys)), 1) % shards, tf.int32)


def splitmix64(keys: tf.Tensor, salt: Any = 0) -> tf.Tensor:
    """SplitMix64's output for the state `key + salt`. No two keys have the same hash."""
    x = keys + salt + int64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = xor_shift(x, shift) * int64(factor)
    return xor_shift(x, 31)


def xor_shift(x: tf.Tensor, shift: int) -> tf.Tensor:
    shifted = shift_right(x, shift)
    if uses_basic_ops():
        return tf.bitcast(tf.bitwise.bitwise_xor(_halves(x), _halves(shifted)), tf.int64)
    return tf.bitwise.bitwise_xor(x, shifted)


def shift_right(x: tf.Tensor, shift: int) -> tf.Tensor:
    """Shifts an int64 as if it had no sign."""
    if not uses_basic_ops():
        shifted = tf.bitwise.right_shift(tf.bitcast(x, tf.uint64), np.uint64(shift))
        return tf.bitcast(shifted, tf.int64)

    def shifted_half(half: tf.Tensor, bits: int) -> tf.Tensor:
        # It takes two divisions, because 2^31 is no int32.
        half = half // 2 ** (bits // 2) // 2 ** (bits - bits // 2) if bits else half
        return tf.cast(half, tf.int64) % 2 ** (32 - bits)

    low, high = tf.unstack(_halves(x), num=2, axis=-1)
    if shift >= 32:
        return shifted_half(high, shift - 32)
    return shifted_half(high, 0) * 2 ** (32 - shift) + shifted_half(low, shift)


def int64(value: int) -> np.int64:
    """The int64 with the same low 64 bits. Sums and products of hashes wrap around like this."""
    return np.uint64(value % 2**64).view(np.int64)


def _halves(x: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(x, tf.int32)


@contextlib.contextmanager
def with_basic_ops() -> Iterator[None]:
    """For an exporter: traces lookups with only the ops that LiteRT and ONNX both have."""
    token = _basic_ops.set(True)
    try:
        yield
    finally:
        _basic_ops.reset(token)


def uses_basic_ops() -> bool:
    return _basic_ops.get()
