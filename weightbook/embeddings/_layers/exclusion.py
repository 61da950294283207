"""Leaves some ids out of `top_k`, by searching for as many more and then dropping them."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook.embeddings._layers import inputs
from weightbook.embeddings._table import hashing, retrieval


def as_batch(exclude: Any, key_dtype: str | None) -> Any:
    if isinstance(exclude, list | tuple) and len({np.size(each) for each in exclude}) > 1:
        rows = [inputs.as_tensor(each, key_dtype) for each in exclude]
        return tf.RaggedTensor.from_row_lengths(tf.concat(rows, 0), list(map(len, rows)))
    is_symbolic = isinstance(exclude, keras.KerasTensor)
    return exclude if is_symbolic else inputs.as_tensor(exclude, key_dtype)


def search_without(
    search: Callable[[Any], list[tf.Tensor]], k: int, exclude: Any, queries: tf.Tensor
) -> list[tf.Tensor]:
    """`search(k)` gives a matrix of scores and one of ids, with a row for each of the queries."""
    if isinstance(exclude, tf.SparseTensor) or exclude.shape.rank not in (1, queries.shape.rank):
        raise ValueError(
            f"exclude must be a vector of ids, or a dense or ragged batch with one for each query; "
            f"got the shape {exclude.shape} for queries of the shape {queries.shape}."
        )
    if isinstance(exclude, tf.RaggedTensor):
        exclude = exclude.merge_dims(0, -2)
        is_real, exclude = tf.sequence_mask(exclude.row_lengths()), exclude.to_tensor()
    else:
        shape = tf.shape(exclude)
        exclude = tf.reshape(exclude, [tf.reduce_prod(shape[:-1]), shape[-1]])
        is_real = tf.ones_like(exclude, tf.bool)
    count = exclude.shape[1] if exclude.shape[1] is not None else tf.shape(exclude)[1]
    scores, ids = search(k + count)
    is_excluded = _is_among(_keys(ids), _keys(exclude), is_real)
    scores, places = tf.math.top_k(
        tf.where(is_excluded, tf.constant(-np.inf, scores.dtype), scores), k
    )
    numbers = tf.where(retrieval.take(is_excluded, places), -1, places)
    return [scores, retrieval.or_no_key(retrieval.take(ids, places), numbers)]


def _keys(ids: tf.Tensor) -> tf.Tensor:
    return tf.reshape(hashing.to_keys(tf.reshape(ids, [-1])), tf.shape(ids))


def _is_among(keys: tf.Tensor, others: tf.Tensor, is_real: tf.Tensor) -> tf.Tensor:
    """Whether each key is among the real ones in its row of `others`, which may have only one."""
    if retrieval.has_fixed_shapes():
        return tf.reduce_any((keys[:, :, None] == others[:, None]) & is_real[:, None], 2)
    # Sorting keeps a long list from taking quadratic time. The gaps go to the end.
    ordered = tf.sort(tf.where(is_real, others, tf.int64.max))
    ordered = tf.broadcast_to(ordered, [tf.shape(keys)[0], tf.shape(ordered)[1]])
    ends = tf.reduce_sum(tf.cast(is_real, tf.int32), 1, keepdims=True)
    return tf.searchsorted(ordered, keys) < tf.minimum(
        tf.searchsorted(ordered, keys, "right"), ends
    )
