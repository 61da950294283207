"""Takes a range of examples out of a batch."""

from typing import Any

import keras
import tensorflow as tf


def slice_batch(batch: Any, start: Any, end: Any) -> Any:
    """The examples from `start` up to `end`, which may lie past the end of the batch.

    Args:
        batch: An array, a tensor (dense, ragged or sparse), or a nested structure of them.
            Scalars and None hold no examples, and are passed through.
        start: A Python integer or a scalar tensor.
        end: The same.
    """

    def rows_of(value: Any) -> Any:
        if isinstance(value, tf.SparseTensor):
            return _sparse_rows(value, start, end)
        return value if value is None or value.shape == () else value[start:end]

    return keras.tree.map_structure(rows_of, batch)


def _sparse_rows(tensor: tf.SparseTensor, start: Any, end: Any) -> tf.SparseTensor:
    first_axis = tf.one_hot(0, tensor.shape.rank, dtype=tf.int64)
    start, end = tf.cast(start, tf.int64), tf.cast(end, tf.int64)
    size = first_axis * (end - start) + (1 - first_axis) * tensor.dense_shape
    rows = tf.sparse.slice(tensor, first_axis * start, size)
    rows.set_shape([None, *tensor.shape[1:]])  # In a graph, the slice forgets the other axes.
    return rows
