"""Rows by key: a hash table from key to row, and columns that grow. All work in a graph."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from weightbook.embeddings._table.resources import Column, Map

Columns = Mapping[str, Any]


class Store:
    """The first `size` rows of each column are in use, with no gaps. Keys come without repeats."""

    def __init__(self) -> None:
        self.index = Map(tf.int64, -1)
        self.columns = {"keys": Column(tf.int64)}

    def size(self) -> tf.Tensor:
        return self.index.size()

    def add_column(self, name: str, column: Column) -> None:
        column.allocate(self.columns["keys"].capacity())
        size = int(self.size())
        for start in range(0, size, 2**16):
            rows = tf.range(start, min(start + 2**16, size), dtype=tf.int64)
            column.write(rows, column.blank(len(rows)))
        self.columns[name] = column

    def clear(self, capacity: int = 0) -> None:
        self.index.clear()
        for column in self.columns.values():
            column.allocate(max(capacity, 1))

    def read(self, name: str, rows: tf.Tensor) -> tf.Tensor:
        return self.columns[name].sparse_read(rows)

    def write(self, rows: tf.Tensor, columns: Columns) -> None:
        for name, values in columns.items():
            self.columns[name].write(rows, values)

    def append(self, keys: tf.Tensor, given: Columns) -> tf.Tensor:
        """Adds keys that are not here yet, and gives their rows."""
        start, count = self.size(), tf.size(keys, tf.int64)
        self._reserve(start, start + count)
        rows = tf.range(start, start + count)
        rows.set_shape([None])
        given = {**given, "keys": keys}
        for name, column in self.columns.items():
            column.write(rows, given[name] if name in given else column.blank(count))
        self.index.insert(keys, rows)
        return rows

    def ensure(self, keys: tf.Tensor, given: Callable[[tf.Tensor], Columns]) -> tf.Tensor:
        """The keys' rows. Those at the `places` that are new get the columns `given(places)`."""
        rows = self.index.find(keys)
        places = tf.where(rows < 0)

        def add() -> tf.Tensor:
            added = self.append(tf.gather(keys, places[:, 0]), given(places[:, 0]))
            return tf.tensor_scatter_nd_update(rows, places, added)

        return tf.cond(tf.size(places) > 0, add, lambda: rows)

    def remove(self, keys: tf.Tensor) -> None:
        """Removes those of the keys that are here, and moves the last rows into the gaps."""
        rows = self.index.find(keys)
        rows, size = rows[rows >= 0], self.size()
        left = size - tf.size(rows, tf.int64)
        gaps, moved = rows[rows < left], tf.raw_ops.ListDiff(x=tf.range(left, size), y=rows).out
        self.index.remove(keys)
        self.index.insert(self.read("keys", moved), gaps)
        for column in self.columns.values():
            column.write(gaps, column.sparse_read(moved))

    def _reserve(self, used: tf.Tensor, needed: tf.Tensor) -> None:
        def grow() -> bool:
            done: list[Any] = []
            for column in self.columns.values():
                # One at a time, so that only one is held twice.
                with tf.control_dependencies(done):
                    done = [column.grow(needed + needed // 2, used)]
            return True

        tf.cond(needed > self.columns["keys"].capacity(), grow, lambda: False)
