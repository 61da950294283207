"""Strings as bytes and lengths, for collectives and Keras's files, which take only numbers."""

import numpy as np
import tensorflow as tf


def join(texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of all the strings, end to end, and the length of each."""
    return np.frombuffer(b"".join(texts), np.uint8), np.array([*map(len, texts)], np.int64)


def split(data: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Undoes `join`."""
    joined, ends = data.tobytes(), np.cumsum(lengths).tolist()
    return np.array(
        [joined[start:end] for start, end in zip([0, *ends], ends, strict=False)], object
    )


def with_ends(texts: np.ndarray) -> list[np.ndarray]:
    """The bytes of all the strings, and where each ends."""
    data, lengths = join(texts)
    return [data, np.cumsum(lengths)]


def take(data: tf.Tensor, ends: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Of the strings that `with_ends` gave, those at a vector of places."""
    starts = tf.where(places > 0, tf.gather(ends, tf.maximum(places - 1, 0)), 0)
    ranges = tf.ragged.range(starts, tf.gather(ends, places))
    return split_tensor(tf.gather(data, ranges.values), ranges.row_lengths())


def join_tensor(texts: tf.Tensor) -> list[tf.Tensor]:
    data = tf.io.decode_raw(tf.strings.reduce_join(texts), tf.uint8)
    return [tf.reshape(data, [-1]), tf.strings.length(texts)]


def split_tensor(data: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    one_byte_strings = tf.constant([bytes([byte]) for byte in range(256)])
    joined = tf.strings.reduce_join(tf.gather(one_byte_strings, tf.cast(data, tf.int32)))
    return tf.strings.substr(joined, tf.cumsum(lengths, exclusive=True), lengths)
