"""Finds a frozen table's rows by key or by inner product, in the ops that each runtime has."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._base import searching
from weightbook._compat import tf_functions
from weightbook.embeddings._table import hashing
from weightbook.embeddings._table.initial_rows import Initial

# A block has at most this many scores, which is 16 MB, and at most this many values in its rows.
BLOCK_SIZE = 2**22

# Takes queries, and some rows as a slice or as numbers. Returns their scores, and whether each row
# is to be considered, or None if all are.
Score = Callable[[tf.Tensor, Any], tuple[tf.Tensor, Any]]


class SortedRows:
    """`size` rows, and at least one sorted key. A subclass defines `read`."""

    def __init__(self, keys: tf.Tensor, size: Any) -> None:
        self.keys, self.size = keys, size

    def find(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """A place among the sorted keys for each key, and whether the key is there."""
        if has_fixed_shapes():
            places = searching.last_not_above(self.keys, self.size, keys)
        else:
            places = tf.maximum(tf.searchsorted(self.keys, keys, side="right") - 1, 0)
        return places, tf.gather(self.keys, places) == keys

    def read(self, places: Any) -> tuple[tf.Tensor, Any]:
        """The rows at some numbers or in a slice, and whether each counts, or None if all do."""
        raise NotImplementedError

    def ids_at(self, places: tf.Tensor) -> tf.Tensor:
        """What `top_k` returns for these rows."""
        return tf.gather(self.keys, places)

    def scores(self, queries: tf.Tensor, places: Any) -> tuple[tf.Tensor, Any]:
        """The inner product of each query with each of these rows, and whether each row counts."""
        rows, counts = self.read(places)
        return tf.matmul(queries, tf.cast(rows, queries.dtype), transpose_b=True), counts

    def search(self, queries: tf.Tensor, k: Any) -> list[tf.Tensor]:
        return search_blocks(queries, k, self.size, self.scores, queries.shape[1])

    def top_k(self, queries: tf.Tensor, k: Any) -> list[tf.Tensor]:
        scores, places = self.search(queries, k)
        return [scores, or_no_key(self.ids_at(tf.maximum(places, 0)), places)]


def or_initial(
    rows: tf.Tensor, is_found: tf.Tensor, keys: tf.Tensor, initial: Initial, salt: Any
) -> Any:
    """`rows`, with the initial row for each key that was not found."""
    if has_fixed_shapes():
        return tf.where(is_found[:, None], rows, initial.in_graph(keys, salt))

    def fill() -> tf.Tensor:
        positions = tf.where(~is_found)
        missing = initial.in_graph(tf.gather(keys, tf.reshape(positions, [-1])), salt)
        return tf.tensor_scatter_nd_update(rows, positions, missing)

    return tf.cond(tf.reduce_all(is_found), lambda: rows, fill)


def has_fixed_shapes() -> bool:
    """Whether the graph is for a compiler or a runtime, in which no shape may depend on values."""
    return hashing.basic_ops.is_set() or tf_functions.is_compiled()


def at(array: Any, rows: Any) -> tf.Tensor:
    return array[rows] if isinstance(rows, slice) else tf.gather(array, rows)


def search_blocks(
    queries: tf.Tensor, k: Any, size: Any, score: Score, width: int
) -> list[tf.Tensor]:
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


def or_no_key(keys: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
    """`keys`, with -1 or an empty string where a search found no row."""
    return tf.where(
        numbers < 0, tf.constant("" if keys.dtype == tf.string else -1, keys.dtype), keys
    )


def take(matrix: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """`tf.gather` with `batch_dims=1`, which not every runtime has."""
    row_starts = tf.range(tf.shape(matrix)[0]) * (matrix.shape[1] or tf.shape(matrix)[1])
    return tf.gather(tf.reshape(matrix, [-1]), row_starts[:, None] + places)
