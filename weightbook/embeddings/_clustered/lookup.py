"""Decodes packed rows, with the ops that TensorFlow, XLA or an exporter's runtime has."""

from typing import Any

import numpy as np
import tensorflow as tf

from weightbook import _codebooks, kernels
from weightbook.embeddings._clustered.packing import SCALES
from weightbook.embeddings._table import hashing, sorted_rows

# For so few queries, it is quicker to add up a row's bytes in a table than to decode the row.
_FEW_QUERIES = 4


class PackedRows(sorted_rows.SortedRows):
    """Each row is its indices and then, if it has another byte, the code of its scale."""

    def __init__(self, keys: tf.Tensor, size: Any, packed: Any, centroids: tf.Tensor) -> None:
        super().__init__(keys, size)
        self._packed, self._centroids = packed, centroids
        self._width, self._k = centroids.shape
        self._bits = _codebooks.index_bits(self._k)
        self._index_bytes = _codebooks.packed_size(self._width, self._bits)

    def bytes_at(self, places: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._packed, places)

    def counts(self, places: tf.Tensor, data: tf.Tensor) -> Any:
        """Whether each of these rows is to be found by a search."""
        return np.True_

    def read(self, places: tf.Tensor) -> tuple[tf.Tensor, Any]:
        if self._packed.shape[1:] == [self._index_bytes]:
            return self._decode(self._packed, places), np.True_
        data = self.bytes_at(places)
        with kernels.uncompiled():
            rows = self._decode(data[:, : self._index_bytes], tf.range(tf.size(places)))
        return rows * self._scales(data)[:, None], self.counts(places, data)

    def scores(self, queries: tf.Tensor, places: tf.Tensor) -> tuple[tf.Tensor, Any]:
        if 8 % self._bits or sorted_rows.has_fixed_shapes():
            return super().scores(queries, places)

        def by_bytes() -> tuple[tf.Tensor, Any]:
            data = self.bytes_at(places)
            scores = _sum_of_bytes(data, self._score_of_each_byte(queries))
            scaled = scores * self._scales(data) if data.shape[1] > self._index_bytes else scores
            return scaled, self.counts(places, data)

        by_rows = super().scores
        is_few = tf.shape(queries)[0] <= _FEW_QUERIES
        return tf.cond(is_few, by_bytes, lambda: by_rows(queries, places))

    def _score_of_each_byte(self, queries: tf.Tensor) -> tf.Tensor:
        """What each value of each of a row's bytes adds to each query's score."""
        count = 8 // self._bits
        products = queries[:, :, None] * self._centroids
        products = tf.pad(products, [[0, 0], [0, count * self._index_bytes - self._width], [0, 0]])
        products = tf.reshape(products, [-1, self._index_bytes, count * self._k])
        fields = np.arange(256) >> (np.arange(count)[:, None] * self._bits) & (self._k - 1)
        places = fields + np.arange(count)[:, None] * self._k
        return tf.reduce_sum(tf.gather(products, places, axis=2), 2)

    def _scales(self, data: tf.Tensor) -> tf.Tensor:
        codes = tf.cast(data[:, self._index_bytes], tf.int32)
        return tf.gather(SCALES.astype(self._centroids.dtype.as_numpy_dtype), codes)

    def _decode(self, packed: Any, places: tf.Tensor) -> tf.Tensor:
        width, k = self._width, self._k
        if not hashing.basic_ops.is_set():
            return kernels.packed_embedding_gather(packed, self._centroids, places, width, axis=1)
        # An index lies within two bytes. Arithmetic stands in for the shifts and masks.
        data = tf.cast(tf.gather(packed, places), tf.int32)
        first, shifts = np.divmod(np.arange(width, dtype=np.int32) * self._bits, 8)
        second = np.minimum(first + 1, packed.shape[1] - 1)
        pairs = tf.gather(data, first, axis=1) + 256 * tf.gather(data, second, axis=1)
        indices = pairs // 2**shifts % k + np.arange(width, dtype=np.int32) * k
        return tf.gather(tf.reshape(self._centroids, [-1]), indices)


def _sum_of_bytes(data: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
    """For each query q and row r, the sum over b of `table[q, b, data[r, b]]`."""
    count = table.shape[1]
    places = tf.cast(data[:, :count], tf.int32) + np.arange(count, dtype=np.int32) * 256
    return tf.reduce_sum(tf.gather(tf.reshape(table, [-1, count * 256]), places, axis=1), 2)
