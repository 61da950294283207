"""A growing set of rows, found by key."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from weightbook.embeddings._table.resources import Column, HashTable
from weightbook.embeddings._table.tracing import Traceable

# Arrays or tensors with an entry for each of some keys, by the name of their column.
Columns = Mapping[str, Any]

# A new column is filled this many rows at a time, so that it is never in memory twice.
_FILL_ROWS = 2**16


class Store(Traceable):
    """A hash table from each key to a row number, and columns that hold the data of each row.

    The first `size()` rows are in use, with no gaps. No method takes the same key twice in one
    call. All of them but `add_column` also work inside a `tf.function`.
    """

    traced_fields = "index", "columns"

    def __init__(self) -> None:
        self.index = HashTable(tf.int64, -1)
        self.columns = {"keys": Column(tf.int64)}

    def size(self) -> tf.Tensor:
        return self.index.size()

    def keys(self) -> tf.Tensor:
        """The key of each row. The caution of `Column.view` applies."""
        return self.columns["keys"].view()[: self.size()]

    def find(self, keys: tf.Tensor) -> tf.Tensor:
        """The row number of each key, or -1 for a key that is not here."""
        return self.index.find(keys)

    def read(self, name: str, rows: tf.Tensor) -> tf.Tensor:
        return self.columns[name].read(rows)

    def write(self, rows: tf.Tensor, columns: Columns) -> None:
        for name, values in columns.items():
            self.columns[name].write(rows, values)

    def append(self, keys: tf.Tensor, columns: Columns) -> tf.Tensor:
        """Adds new keys, and returns their row numbers. A column that is left out has defaults."""
        start, count = self.size(), tf.size(keys, tf.int64)
        has_grown = self._reserve(start, start + count)
        rows = tf.range(start, start + count)
        rows.set_shape([None])
        columns = {**columns, "keys": keys}
        for name, column in self.columns.items():
            column.write(rows, columns[name] if name in columns else column.default_rows(count))
        with tf.control_dependencies([has_grown]):  # A lookup must find no row past the end.
            self.index.insert(keys, rows)
        return rows

    def find_or_append(
        self, keys: tf.Tensor, new_columns: Callable[[tf.Tensor], Columns]
    ) -> tf.Tensor:
        """The row number of each key, after adding those that are not here.

        `new_columns` takes the positions of the new keys in `keys`, and returns their columns.
        """
        rows = self.find(keys)

        def append() -> tf.Tensor:
            positions = tf.where(rows < 0)
            flat = tf.reshape(positions, [-1])
            added = self.append(tf.gather(keys, flat), new_columns(flat))
            return tf.tensor_scatter_nd_update(rows, positions, added)

        return tf.cond(tf.reduce_min(rows) < 0, append, lambda: rows)

    def remove(self, keys: tf.Tensor) -> None:
        """Removes those of the keys that are here, and moves the last rows into the gaps."""
        rows = self.find(keys)
        rows, size = rows[rows >= 0], self.size()
        new_size = size - tf.size(rows, tf.int64)
        gaps = rows[rows < new_size]
        moved = tf.raw_ops.ListDiff(x=tf.range(new_size, size), y=rows).out
        self.index.remove(keys)
        self.index.insert(self.read("keys", moved), gaps)
        for column in self.columns.values():
            column.write(gaps, column.read(moved))

    def clear(self, capacity: int) -> None:
        """Removes every key, and makes room for `capacity` new ones."""
        self.index.clear()
        for column in self.columns.values():
            # It never gets shorter, since a lookup may be under way. Unused rows take no memory.
            column.reallocate(max(capacity, int(column.capacity())))

    def add_column(self, name: str, column: Column) -> None:
        """Adds a column, in which the keys that are already here have its default."""
        column.reallocate(self.columns["keys"].capacity())
        size = int(self.size())
        for start in range(0, size, _FILL_ROWS):
            rows = tf.range(start, min(start + _FILL_ROWS, size), dtype=tf.int64)
            column.write(rows, column.default_rows(len(rows)))
        self.columns[name] = column

    def _reserve(self, used: tf.Tensor, needed: tf.Tensor) -> Any:
        def grow() -> bool:
            previous: list[Any] = []
            for column in self.columns.values():
                # One column at a time, so that only one is in memory twice.
                with tf.control_dependencies(previous):
                    # Growing by a fixed factor keeps the total copying linear in the size.
                    previous = [column.grow(needed + needed // 2, used)]
            return True

        return tf.cond(needed > self.columns["keys"].capacity(), grow, lambda: False)
