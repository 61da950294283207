"""Reads packed rows by key, with the ops that TensorFlow, XLA or an exporter's runtime has."""

from typing import Any

import numpy as np
import tensorflow as tf

from weightbook import _codebooks, kernels
from weightbook._base import searching
from weightbook._compat import tf_functions
from weightbook.embeddings._table import hashing, retrieval
from weightbook.embeddings._table.initial_rows import InitialRows


class SortedRows:
    """At least one packed row, with sorted keys. A subclass may hold them in another layout."""

    def __init__(self, keys: tf.Tensor, size: Any, packed: Any, centroids: tf.Tensor) -> None:
        self.keys, self.size, self._packed, self._centroids = keys, size, packed, centroids

    def find(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """A place for each key, and whether the key is there."""
        if _has_fixed_shapes():
            places = searching.last_not_above(self.keys, self.size, keys)
        else:
            places = tf.maximum(tf.searchsorted(self.keys, keys, side="right") - 1, 0)
        return places, tf.gather(self.keys, places) == keys

    def read(self, places: tf.Tensor) -> tuple[tf.Tensor, Any]:
        """The rows, and whether each of them counts."""
        return self._decode(self._packed, places), np.True_

    def top_k(self, queries: tf.Tensor, k: int, read: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
        scores, places = retrieval.search(queries, k, self.size, read or self.read)
        return scores, retrieval.or_no_key(tf.gather(self.keys, tf.maximum(places, 0)), places)

    def _decode(self, packed: Any, places: tf.Tensor) -> tf.Tensor:
        width, k = self._centroids.shape
        if not hashing.basic_ops.is_set():
            return kernels.packed_embedding_gather(packed, self._centroids, places, width, axis=1)
        # An index lies within two bytes. Arithmetic stands in for the shifts and masks.
        data = tf.cast(tf.gather(packed, places), tf.int32)
        first, shifts = np.divmod(np.arange(width, dtype=np.int32) * _codebooks.index_bits(k), 8)
        second = np.minimum(first + 1, packed.shape[1] - 1)
        pairs = tf.gather(data, first, axis=1) + 256 * tf.gather(data, second, axis=1)
        indices = pairs // 2**shifts % k + np.arange(width, dtype=np.int32) * k
        return tf.gather(tf.reshape(self._centroids, [-1]), indices)


def or_initial(rows: tf.Tensor, is_found: tf.Tensor, keys: tf.Tensor, initial: InitialRows) -> Any:
    """`rows`, with the initial row for each key that was not found."""
    if _has_fixed_shapes():
        return tf.where(is_found[:, None], rows, initial.rows(keys))
    return initial.fill_missing(rows, keys, ~is_found)


def _has_fixed_shapes() -> bool:
    """Whether the graph is for a compiler or a runtime, in which no shape may depend on values."""
    return hashing.basic_ops.is_set() or tf_functions.is_compiled()
