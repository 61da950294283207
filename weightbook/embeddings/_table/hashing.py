"""Keys as int64, their hashes, and their shards. Stored tables depend on all three."""

from typing import Any

import numpy as np
import tensorflow as tf

KEY_DTYPES = "int64", "string"


class FloatKeysError(ValueError, NotImplementedError):
    """Given the second kind, a Sequential drops the float input that it made up for itself."""


def dtype_of(dtype: Any, table: str) -> str:
    """Which of KEY_DTYPES ids of this type are."""
    dtype = tf.as_dtype(dtype)
    if dtype == tf.string or dtype.is_integer:
        return "int64" if dtype.is_integer else "string"
    raise FloatKeysError(
        f"The keys of {table} must be integers or strings; got {dtype.name}, which cannot hold "
        "every id. Pass integers, and give a keras.Input dtype='int64' or dtype='string'."
    )


def as_tensor(ids: Any, key_dtype: str | None = None) -> Any:
    """Lists and arrays of ids as a tensor. Left alone, TensorFlow would guess int32."""
    if tf.is_tensor(ids):
        return ids
    array = np.asarray(ids)
    if not array.size:
        return tf.zeros(array.shape, key_dtype or "int64")
    if array.dtype.kind in "SU" and not isinstance(ids, np.ndarray):
        return tf.constant(ids)  # NumPy drops a string's final zero bytes.
    try:
        return tf.constant(array)
    except ValueError as error:
        raise ValueError(f"Keys must be all strings, or all integers of 64 bits: {error}") from None


def from_floats(ids: tf.Tensor, key_dtype: str | None, table: str) -> tf.Tensor:
    """Floats as ids. When it runs, this fails for any that may have been rounded."""
    is_exact = tf.reduce_all((tf.abs(ids) < 2**24) & (tf.round(ids) == ids))
    problem = f"These floats are no keys of {table}. Export with a signature of the keys' type."
    usable = is_exact & (key_dtype != "string") & (ids.dtype.size >= 4)
    with tf.control_dependencies([tf.debugging.Assert(usable, [problem])]):
        return tf.cast(ids, tf.int64)


def as_int64(ids: tf.Tensor) -> tf.Tensor:
    """A vector of ids as keys. A string's key is its fingerprint."""
    if ids.dtype == tf.string:
        return tf.bitcast(tf.fingerprint(ids), tf.int64)
    return tf.cast(ids, tf.int64)


def mixed(keys: tf.Tensor, salt: int = 0) -> tf.Tensor:
    """SplitMix64's output for the state `key + salt`, as uint64. No two keys have the same."""
    x = tf.bitcast(keys, tf.uint64) + word(salt + 0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = folded(x, shift) * word(factor)
    return folded(x, 31)


def folded(x: tf.Tensor, shift: int) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, word(shift)))


def word(value: int) -> tf.Tensor:
    return tf.constant(np.uint64(value % 2**64))


def shard_of(keys: Any, shards: int) -> tf.Tensor:
    hashes = tf.bitwise.right_shift(mixed(tf.convert_to_tensor(keys)), word(1))
    return tf.cast(tf.bitcast(hashes, tf.int64) % shards, tf.int32)


def join_texts(texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The strings' bytes and lengths, for whatever cannot carry strings."""
    return np.frombuffer(b"".join(texts), np.uint8), np.array([*map(len, texts)], np.int64)


def split_texts(data: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    whole, ends = data.tobytes(), np.cumsum(lengths).tolist()
    return np.array(
        [whole[start:end] for start, end in zip([0, *ends], ends, strict=False)], object
    )
