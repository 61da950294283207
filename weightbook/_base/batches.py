"""Slices batches."""

from typing import Any

import tensorflow as tf


def slice_batch(tensor: Any, start: Any, end: Any) -> Any:
    if not isinstance(tensor, tf.SparseTensor):
        return tensor if tensor.shape.rank == 0 else tensor[start:end]
    first = tf.one_hot(0, tensor.shape.rank, dtype=tf.int64)
    start, end = tf.cast(start, tf.int64), tf.cast(end, tf.int64)
    size = first * (end - start) + (1 - first) * tensor.dense_shape
    rows = tf.sparse.slice(tensor, first * start, size)
    rows.set_shape([None, *tensor.shape[1:]])
    return rows
