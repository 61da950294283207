"""Decodes clustered rows, with the ops that TensorFlow, XLA or an exporter's runtime has."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook import kernels
from weightbook._base import flags, packing
from weightbook.embeddings._clustered.fitting import SCALES
from weightbook.embeddings._table import hashing, retrieval

# For so few queries, it is quicker to add up a row's bytes in a table than to decode the row.
_FEW_QUERIES = 4
# That takes ops for each byte, which would take long to compile for a longer row.
_MAX_BYTES = 128


class RowDecoder(retrieval.SortedRows):
    """Each row is its packed indices and then, if it has another byte, the code of its scale."""

    def __init__(self, keys: tf.Tensor, size: Any, data: Any, centroids: tf.Tensor) -> None:
        super().__init__(keys, size)
        self._data, self._centroids = data, centroids
        self._width, self._k = centroids.shape
        self._bits = packing.index_bits(self._k)
        self._index_bytes = packing.packed_size(self._width, self._bits)

    def bytes_at(self, places: Any) -> tf.Tensor:
        return retrieval.at(self._data, places)

    def counts(self, places: Any, data: tf.Tensor) -> Any:
        """Whether each of these rows is to be found, or None if all are."""
        return None

    def read(self, places: Any) -> tuple[tf.Tensor, Any]:
        if self._data.shape[1:] == [self._index_bytes] and not isinstance(places, slice):
            return self._decode(self._data, places), None
        data = self.bytes_at(places)
        with flags.uncompiled():
            rows = self._decode(data[:, : self._index_bytes], tf.range(tf.shape(data)[0]))
        if data.shape[1] > self._index_bytes:
            rows *= _scales(data[:, self._index_bytes], rows.dtype)[:, None]
        return rows, self.counts(places, data)

    def search(self, queries: tf.Tensor, k: Any) -> list[tf.Tensor]:
        def score(queries: tf.Tensor, places: slice) -> tuple[tf.Tensor, Any]:
            data = self.bytes_at(places)
            scores = _compiled_scores(data.shape[1], (self._width, self._k), queries.dtype)
            return scores(data, queries, self._centroids), self.counts(places, data)

        by_decoding = functools.partial(super().search, queries, k)
        if retrieval.has_fixed_shapes() or self._index_bytes > _MAX_BYTES:
            return by_decoding()
        by_bytes = functools.partial(retrieval.search_blocks, queries, k, self.size, score, 1)
        if queries.shape[0] is not None:
            return by_bytes() if 0 < queries.shape[0] <= _FEW_QUERIES else by_decoding()
        count = tf.shape(queries)[0]
        return tf.cond((count > 0) & (count <= _FEW_QUERIES), by_bytes, by_decoding)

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


def _scales(codes: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.gather(SCALES.astype(dtype.as_numpy_dtype), tf.cast(codes, tf.int32))


def _scores(data: tf.Tensor, queries: tf.Tensor, centroids: tf.Tensor) -> tf.Tensor:
    """Takes as many indices at once as a byte holds, and looks up what they add to each score."""
    width, k = centroids.shape
    bits = packing.index_bits(k)
    count, index_bytes = 8 // bits, packing.packed_size(width, bits)
    products = tf.pad(queries[:, :, None] * centroids, [[0, 0], [0, -width % count], [0, 0]])
    products = tf.reshape(products, [-1, -(-width // count), count * k])
    places = (np.arange(256) >> np.c_[:count] * bits) % k + np.c_[:count] * k
    sums, scores = tf.reduce_sum(tf.gather(products, places, axis=2), 2), 0
    for group in range(sums.shape[1]):
        byte, shift = divmod(group * count * bits, 8)
        field = tf.cast(data[:, byte], tf.int32)
        if shift:
            following = tf.cast(data[:, min(byte + 1, index_bytes - 1)], tf.int32)
            field = tf.bitwise.right_shift(field + 256 * following, shift) & 255
        scores += tf.gather(sums[:, group], field, axis=1)
    has_scales = data.shape[1] > index_bytes
    return scores * _scales(data[:, index_bytes], queries.dtype) if has_scales else scores


@functools.cache
def _compiled_scores(row_bytes: int, shape: tuple[int, ...], dtype: tf.DType) -> Any:
    def scores(*arguments: tf.Tensor) -> tf.Tensor:
        # Unlike jit_compile, this also runs on a server without XLA.
        with tf.xla.experimental.jit_scope():
            return _scores(*arguments)

    specs = ([None, row_bytes], tf.uint8), ([None, shape[0]], dtype), (shape, dtype)
    return tf.function(scores, [tf.TensorSpec(*spec) for spec in specs], autograph=False)
