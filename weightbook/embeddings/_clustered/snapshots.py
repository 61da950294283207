"""Packed rows in a single vector, which one assignment replaces while lookups go on.

A snapshot is a vector of int64: n sorted keys, then the words of each key's row, then the
centroids, and last the number of keys in the whole table. A row's indices are followed by a byte
that is 0 if the key has been removed.

XLA compiles again for each length. So n is rounded up, by repeating the last key and its row.
"""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook import _codebooks, kernels
from weightbook.embeddings._clustered.lookup import SortedRows
from weightbook.embeddings._clustered.packing import Packed

_WORD_BYTES = 8
# There are this many lengths between one power of two and the next, from this length on.
_LENGTHS_PER_DOUBLING, _SHORTEST = 8, 256


@dataclasses.dataclass(frozen=True)
class Layout:
    """What is needed to take a snapshot apart."""

    width: int
    bits: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        return _codebooks.packed_size(self.width, self.bits)

    @property
    def row_words(self) -> int:
        return self.row_bytes // _WORD_BYTES + 1

    @property
    def centroid_words(self) -> int:
        return self.width * 2**self.bits * np.dtype(self.dtype).itemsize // _WORD_BYTES

    def entries_in(self, length: Any) -> Any:
        return (length - self.centroid_words - 1) // (1 + self.row_words)

    def write(self, rows: Packed, is_present: np.ndarray, count: int) -> np.ndarray:
        n = len(rows.keys)
        unit = max(_SHORTEST, 2 ** n.bit_length() // (2 * _LENGTHS_PER_DOUBLING))
        length = (n // unit + 1) * unit * (1 + self.row_words) + self.centroid_words + 1
        vector = np.zeros(length, np.int64)
        own, own_flags = self.read(vector)
        for target, values in zip((*own[:2], own_flags), (*rows[:2], is_present), strict=True):
            target[:n], target[n:] = values, values[-1] if n else 0
        own.centroids[:], vector[-1] = rows.centroids, count
        return vector

    def read(self, vector: np.ndarray) -> tuple[Packed, np.ndarray]:
        """Views of the rows, with their repeats, and of whether each is present."""
        n, end = self.entries_in(len(vector)), -self.centroid_words - 1
        data = vector[n:end].view(np.uint8).reshape(n, -1)
        centroids = vector[end:-1].view(self.dtype).reshape(self.width, -1)
        return Packed(vector[:n], data[:, : self.row_bytes], centroids), data[:, self.row_bytes]


class Snapshot(SortedRows):
    """Reads a snapshot in a graph, without copying it."""

    def __init__(self, vector: tf.Tensor, layout: Layout) -> None:
        self._layout, size = layout, layout.entries_in(tf.size(vector))
        centroids = tf.bitcast(vector[-layout.centroid_words - 1 : -1], layout.dtype)
        super().__init__(
            vector[:size], size, vector, tf.reshape(centroids, [layout.width, 2**layout.bits])
        )

    def read(self, places: tf.Tensor) -> tuple[tf.Tensor, Any]:
        words, row_bytes = self._layout.row_words, self._layout.row_bytes
        data = tf.gather(self._packed, self.size + places[:, None] * words + tf.range(words))
        data = tf.reshape(tf.bitcast(data, tf.uint8), [-1, words * _WORD_BYTES])
        with kernels.uncompiled():
            rows = self._decode(data[:, :row_bytes], tf.range(tf.size(places)))
        return rows, data[:, row_bytes] != 0

    def is_repeat(self, places: tf.Tensor) -> tf.Tensor:
        before = tf.gather(self.keys, tf.maximum(places - 1, 0))
        return (places > 0) & (before == tf.gather(self.keys, places))
