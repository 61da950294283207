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


def join_tensor(texts: tf.Tensor) -> list[tf.Tensor]:
    parts = tf.numpy_function(join, [texts], [tf.uint8, tf.int64], stateful=False)
    return [tf.ensure_shape(part, [None]) for part in parts]


def split_tensor(data: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    texts = tf.numpy_function(split, [data, lengths], tf.string, stateful=False)
    return tf.ensure_shape(texts, [None])
