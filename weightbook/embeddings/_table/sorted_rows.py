"""Reads the rows of a frozen table, with the ops that TensorFlow, XLA or a runtime has."""

from typing import Any

import tensorflow as tf

from weightbook._base import searching
from weightbook.embeddings._table import retrieval
from weightbook.embeddings._table.initial_rows import InitialRows


class SortedRows:
    """`size` rows, and at least one sorted key. A subclass defines `read`."""

    def __init__(self, keys: tf.Tensor, size: Any) -> None:
        self.keys, self.size = keys, size

    def find(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """A place among the sorted keys for each key, and whether the key is there."""
        if retrieval.has_fixed_shapes():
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
        return retrieval.search(queries, k, self.size, self.scores, queries.shape[1])

    def top_k(self, queries: tf.Tensor, k: Any) -> list[tf.Tensor]:
        scores, places = self.search(queries, k)
        return [scores, retrieval.or_no_key(self.ids_at(tf.maximum(places, 0)), places)]


def or_initial(
    rows: tf.Tensor, is_found: tf.Tensor, keys: tf.Tensor, initial: InitialRows, salt: Any
) -> Any:
    """`rows`, with the initial row for each key that was not found."""
    if retrieval.has_fixed_shapes():
        return tf.where(is_found[:, None], rows, initial.in_graph(keys, salt))

    def fill() -> tf.Tensor:
        positions = tf.where(~is_found)
        missing = initial.in_graph(tf.gather(keys, tf.reshape(positions, [-1])), salt)
        return tf.tensor_scatter_nd_update(rows, positions, missing)

    return tf.cond(tf.reduce_all(is_found), lambda: rows, fill)
