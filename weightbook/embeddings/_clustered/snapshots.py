"""Clustered rows in a single vector, which one assignment replaces while lookups go on.

A snapshot is a vector of int64: n sorted keys, then the words of each key's row, the centroids, the
salt of the initial rows, and last the number of keys in the whole table.

XLA compiles again for each length. So n is rounded up, by repeating the last key and its row.
"""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._base import packing
from weightbook.embeddings._clustered.decoding import RowDecoder
from weightbook.embeddings._clustered.fitting import ClusteredRows
from weightbook.embeddings._table import retrieval

SALT, COUNT = -2, -1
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
    def index_bytes(self) -> int:
        return packing.packed_size(self.width, self.bits)

    @property
    def row_words(self) -> int:
        return self.index_bytes // _WORD_BYTES + 1

    @property
    def centroids(self) -> slice:
        words = self.width * 2**self.bits * np.dtype(self.dtype).itemsize // _WORD_BYTES
        return slice(SALT - words, SALT)

    def zero_centroids(self) -> np.ndarray:
        return np.zeros((self.width, 2**self.bits), self.dtype)

    def entries_in(self, length: Any) -> Any:
        return (length + self.centroids.start) // (1 + self.row_words)

    def write(self, rows: ClusteredRows, salt: Any, count: int) -> np.ndarray:
        n = len(rows.keys)
        unit = max(_SHORTEST, 2 ** n.bit_length() // (2 * _LENGTHS_PER_DOUBLING))
        length = (n // unit + 1) * unit * (1 + self.row_words) - self.centroids.start
        own = self.read(vector := np.zeros(length, np.int64))
        for target, values in zip(own[:2], rows[:2], strict=True):
            target[:n], target[n:] = values, values[-1] if n else 0
        own.centroids[:], vector[SALT], vector[COUNT] = rows.centroids, salt, count
        return vector

    def read(self, vector: np.ndarray) -> ClusteredRows:
        """Views of the rows, with their repeats and with those that mark a removed key."""
        n = self.entries_in(len(vector))
        data = vector[n : self.centroids.start].view(np.uint8).reshape(n, -1)
        centroids = vector[self.centroids].view(self.dtype).reshape(self.width, -1)
        return ClusteredRows(vector[:n], data[:, : self.index_bytes + 1], centroids)


class Snapshot(RowDecoder):
    """Reads a snapshot in a graph, without copying it."""

    def __init__(self, vector: tf.Tensor, layout: Layout) -> None:
        self._layout, size = layout, layout.entries_in(tf.size(vector))
        centroids = tf.bitcast(vector[layout.centroids], layout.dtype)
        super().__init__(
            vector[:size], size, vector, tf.reshape(centroids, [layout.width, 2**layout.bits])
        )

    def bytes_at(self, places: Any) -> tf.Tensor:
        words = self._layout.row_words
        if isinstance(places, slice):
            data = self._data[self.size + places.start * words : self.size + places.stop * words]
        else:
            data = tf.gather(self._data, self.size + places[:, None] * words + tf.range(words))
        return tf.reshape(tf.bitcast(data, tf.uint8), [-1, words * _WORD_BYTES])

    def counts(self, places: Any, data: tf.Tensor) -> Any:
        return data[:, self._layout.index_bytes] != 0


class SearchedSnapshot(Snapshot):
    """One in which each key counts once, and only if a `newer` snapshot does not have it."""

    def __init__(self, vector: tf.Tensor, layout: Layout, newer: Snapshot | None = None) -> None:
        super().__init__(vector, layout)
        # Of a key's repeats, `find` gives the last.
        self._is_current = tf.concat([self.keys[:-1] != self.keys[1:], [True]], 0)
        if newer:
            places, is_here = self.find(newer.keys)
            hits = tf.math.unsorted_segment_max(tf.cast(is_here, tf.uint8), places, self.size)
            self._is_current &= hits == 0

    def counts(self, places: Any, data: tf.Tensor) -> Any:
        return super().counts(places, data) & retrieval.at(self._is_current, places)
