"""Finds the rows of a frozen table with the highest inner products, a block at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._compat import tf_functions

# A block has at most this many scores, which is 16 MB, and at most this many values in its rows.
BLOCK_SIZE = 2**22

# Takes queries and row numbers. Returns their scores, and whether each row is to be considered.
Score = Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, Any]]


def search(queries: tf.Tensor, k: Any, size: Any, score: Score) -> tuple[tf.Tensor, tf.Tensor]:
    """For each query, the `k` highest scores among `size` rows, and those rows' numbers.

    If there are too few rows, the other scores are minus infinity and the other numbers are -1.
    """
    count = tf.shape(queries)[0]
    length = tf.maximum(BLOCK_SIZE // tf.maximum(count, queries.shape[1]), k)
    if not tf.is_tensor(size):
        length = tf.minimum(length, max(size, 1))
    worst = tf.constant(-np.inf, queries.dtype)

    def take_block(start: tf.Tensor, best: tf.Tensor, numbers: tf.Tensor) -> list[tf.Tensor]:
        # XLA needs blocks of one length, so the last may go past the end.
        block = start + tf.range(length if is_fixed else tf.minimum(length, size - start))
        scores, is_valid = score(queries, tf.minimum(block, size - 1))
        # Not with tf.where, which tf2onnx turns into a product with the infinity.
        scores += tf.gather(tf.stack([worst, 0]), tf.cast((block < size) & is_valid, tf.int32))
        best, places = tf.math.top_k(tf.concat([best, scores], 1), k)
        earlier = take(numbers, tf.minimum(places, k - 1))
        return [start + length, best, tf.where(places < k, earlier, start + places - k)]

    is_fixed = not tf.is_tensor(size) or tf_functions.is_compiled()
    shape = tf.TensorShape([None, None if tf.is_tensor(k) else k])
    _, best, numbers = tf.while_loop(
        lambda start, *_: start < size,
        take_block,
        [tf.constant(0), tf.fill([count, k], worst), tf.fill([count, k], -1)],
        [tf.TensorShape([]), shape, shape],
        parallel_iterations=1,  # So that only one block is in memory.
    )
    return best, numbers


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
