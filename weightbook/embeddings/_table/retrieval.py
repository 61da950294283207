"""Finds the rows of a frozen table with the highest inner products, a block at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._compat import tf_functions
from weightbook.embeddings._table import hashing

# A block has at most this many scores, which is 16 MB, and at most this many values in its rows.
BLOCK_SIZE = 2**22

# Takes queries, and some rows as a slice or as numbers. Returns their scores, and whether each row
# is to be considered, or None if all are.
Score = Callable[[tf.Tensor, Any], tuple[tf.Tensor, Any]]


def has_fixed_shapes() -> bool:
    """Whether the graph is for a compiler or a runtime, in which no shape may depend on values."""
    return hashing.basic_ops.is_set() or tf_functions.is_compiled()


def at(array: Any, rows: Any) -> tf.Tensor:
    return array[rows] if isinstance(rows, slice) else tf.gather(array, rows)


def search(queries: tf.Tensor, k: Any, size: Any, score: Score, width: int) -> list[tf.Tensor]:
    """For each query, the `k` highest scores among `size` rows, and those rows' numbers.

    If there are too few rows, the other scores are minus infinity and the other numbers are -1.
    `width` is the number of values that `score` makes for each row.
    """
    count, is_fixed = tf.shape(queries)[0], has_fixed_shapes()
    length = tf.maximum(BLOCK_SIZE // tf.maximum(count, width), k)
    if not tf.is_tensor(size):
        length = tf.minimum(length, max(size, 1))
    worst = tf.constant(-np.inf, queries.dtype)

    def take_block(start: tf.Tensor, best: tf.Tensor, numbers: tf.Tensor) -> list[tf.Tensor]:
        if is_fixed:  # The blocks have one length, so the last may go past the end.
            block = start + tf.range(length)
            scores, counts = score(queries, tf.minimum(block, size - 1))
            counts = (block < size) & (np.True_ if counts is None else counts)
            # Not with tf.where, which tf2onnx turns into a product with the infinity.
            scores += tf.gather(tf.stack([worst, 0]), tf.cast(counts, tf.int32))
        else:
            scores, counts = score(queries, slice(start, tf.minimum(start + length, size)))
            scores = scores if counts is None else tf.where(counts, scores, worst)
            scores, columns = _candidates(scores, k, worst)
        best, places = tf.math.top_k(tf.concat([best, scores], 1), k)
        new = places - k if is_fixed else take(columns, tf.maximum(places - k, 0))
        earlier = take(numbers, tf.minimum(places, k - 1))
        return [start + length, best, tf.where(places < k, earlier, start + new)]

    shape = tf.TensorShape([None, None if tf.is_tensor(k) else k])
    return tf.while_loop(
        lambda start, *_: start < size,
        take_block,
        [tf.constant(0), tf.fill([count, k], worst), tf.fill([count, k], -1)],
        [tf.TensorShape([]), shape, shape],
        parallel_iterations=1,  # So that only one block is in memory.
    )[1:]


def _candidates(scores: tf.Tensor, k: Any, worst: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A few scores of each query, among which are its `k` highest, and their columns.

    They are in the `k` groups with the highest maxima, and a maximum is much quicker than `top_k`.
    """
    count, length = tf.shape(scores)[0], tf.shape(scores)[1]
    size = 16 * (1 + tf.cast(tf.sqrt(tf.cast(length // k, tf.float32)), tf.int32) // 16)
    groups = -(-length // size)
    scores = tf.pad(scores, [[0, 0], [0, groups * size - length]], constant_values=worst)
    scores = tf.reshape(scores, [count, groups, size])
    chosen = tf.math.top_k(tf.reduce_max(scores, 2), tf.minimum(k, groups)).indices
    shape = [count, tf.shape(chosen)[1] * size]
    columns = tf.reshape(chosen[:, :, None] * size + tf.range(size), shape)
    return tf.reshape(tf.gather(scores, chosen, batch_dims=1), shape), columns


def best_of(scores: tf.Tensor, keys: tf.Tensor, k: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """The `k` highest scores in each row, and their keys."""
    best, places = tf.math.top_k(scores, k)
    return best, take(keys, places)


def or_no_key(keys: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
    """`keys`, with -1 or an empty string where `search` found no row."""
    return tf.where(
        numbers < 0, tf.constant("" if keys.dtype == tf.string else -1, keys.dtype), keys
    )


def take(matrix: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """`tf.gather` with `batch_dims=1`, which not every runtime has."""
    row_starts = tf.range(tf.shape(matrix)[0]) * (matrix.shape[1] or tf.shape(matrix)[1])
    return tf.gather(tf.reshape(matrix, [-1]), row_starts[:, None] + places)
