"""The ids that a user passes: their types, and their layout in a dense, ragged or sparse batch."""

from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf


class FloatIdsError(ValueError, NotImplementedError):
    """The ids are not integers or strings.

    A Sequential without an Input first tries its layers on a float input. It takes a
    NotImplementedError to mean that it should wait for the real data.
    """


def key_dtype_of(dtype: Any, table_name: str) -> str:
    """Whether ids of this type need a table of "int64" or of "string" keys."""
    dtype = tf.as_dtype(dtype)
    if dtype == tf.string or dtype.is_integer:
        return "int64" if dtype.is_integer else "string"
    raise FloatIdsError(
        f"The keys of {table_name} must be integers or strings; got {dtype.name}, which cannot "
        "hold every id. Pass integers, and give a keras.Input dtype='int64' or dtype='string'."
    )


def as_tensor(ids: Any, key_dtype: str | None) -> Any:
    """Lists and arrays of ids as a tensor. Left to itself, TensorFlow would guess int32."""
    if tf.is_tensor(ids):
        return ids
    array = np.asarray(ids)
    if not array.size:
        return tf.zeros(array.shape, key_dtype or "int64")
    if array.dtype.kind in "SU" and not isinstance(ids, np.ndarray):
        return tf.constant(ids)  # NumPy drops the zero bytes at the end of a string.
    try:
        return tf.constant(array)
    except ValueError as error:
        raise ValueError(f"Keys must be all strings, or all integers of 64 bits: {error}") from None


def from_floats(ids: tf.Tensor, key_dtype: str | None, table_name: str) -> tf.Tensor:
    """Casts floats to int64. The graph fails when it runs if any of them may have been rounded."""
    # Smaller floats hold too few integers to be used.
    is_usable = tf.reduce_all(is_exact(ids)) & (key_dtype != "string") & (ids.dtype.size >= 4)
    problem = (
        f"These floats are no keys of {table_name}. Export with a signature of the keys' type."
    )
    with tf.control_dependencies([tf.debugging.Assert(is_usable, [problem])]):
        return tf.cast(ids, tf.int64)


def is_exact(floats: tf.Tensor) -> tf.Tensor:
    """Whether each is an integer so small that no other integer is rounded to it."""
    limit = 2.0 ** (ml_dtypes.finfo(floats.dtype.as_numpy_dtype).nmant + 1)
    return (tf.abs(floats) < limit) & (tf.round(floats) == floats)


def values_of(batch: Any) -> tf.Tensor:
    """The values of a ragged or sparse tensor, or a dense tensor itself."""
    if isinstance(batch, tf.RaggedTensor):
        return batch.flat_values
    return batch.values if isinstance(batch, tf.SparseTensor) else batch


def weight_values(ids: Any, weights: Any, table_name: str) -> tf.Tensor:
    """The weight of each of `values_of(ids)`, after checking that the two batches match."""
    problem = (
        f"The weights for {table_name} must be a tensor of the same kind and shape as its ids, "
        "with a value for each id."
    )
    weights = weights if tf.is_tensor(weights) else tf.constant(weights)
    ids_layout, weights_layout = _layout(ids), _layout(weights)
    if len(ids_layout) != len(weights_layout) or _kind(ids) is not _kind(weights):
        raise ValueError(problem)
    try:
        checks = [
            tf.debugging.assert_equal(expected, tf.cast(found, expected.dtype), problem)
            for expected, found in zip(ids_layout, weights_layout, strict=True)
        ]
    except (tf.errors.InvalidArgumentError, ValueError):
        raise ValueError(problem) from None
    with tf.control_dependencies(checks):
        return tf.ensure_shape(values_of(weights), values_of(ids).shape)


def as_batch(matrix: tf.Tensor, batch: tf.Tensor, drop_last_axis: bool = False) -> tf.Tensor:
    """Given a row for each value of `batch`, or for each of its vectors, restores its axes."""
    axes = slice(-1 if drop_last_axis else None)
    if batch.shape[axes].rank == 1:
        return matrix
    result = tf.reshape(matrix, tf.concat([tf.shape(batch)[axes], [matrix.shape[1]]], 0))
    result.set_shape(batch.shape[axes].concatenate(matrix.shape[1:]))
    return result


def arrange_like(ids: Any, rows: tf.Tensor, sum_last_axis: bool) -> Any:
    """Given a row for each of `values_of(ids)`, puts each row where its id is in the batch.

    Sparse ids give a dense result, with zeros in the gaps.
    """
    if isinstance(ids, tf.SparseTensor):
        # scatter_nd adds up the rows that have the same index.
        axes = slice(-1 if sum_last_axis else None)
        shape = tf.concat([ids.dense_shape[axes], [rows.shape[-1]]], 0)
        result = tf.scatter_nd(ids.indices[:, axes], rows, shape)
        result.set_shape(ids.shape[axes].concatenate(rows.shape[-1:]))
        return result
    if isinstance(ids, tf.RaggedTensor):
        rows = ids.with_flat_values(rows)
    return tf.reduce_sum(rows, -2) if sum_last_axis else rows


def _kind(batch: Any) -> type:
    return next((k for k in (tf.RaggedTensor, tf.SparseTensor) if isinstance(batch, k)), tf.Tensor)


def _layout(batch: Any) -> list[tf.Tensor]:
    """Tensors that are equal for two batches of one kind if their values are in the same places."""
    if isinstance(batch, tf.RaggedTensor):
        return [tf.shape(batch.flat_values), *batch.nested_row_splits]
    if isinstance(batch, tf.SparseTensor):
        return [tf.shape(batch.values), batch.indices]
    return [tf.rank(batch), tf.shape(batch)]
