"""A growing set of rows, found by key."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from weightbook.embeddings import _loops
from weightbook.embeddings._table import columns as arrays
from weightbook.embeddings._table.columns import Column
from weightbook.embeddings._table.initial_rows import InitialRows

# An array with an entry for each of some keys, by the name of its column.
Columns = dict[str, np.ndarray]
# Takes the positions of the new keys among some keys, and returns any of their columns.
NewColumns = Callable[[np.ndarray], Mapping[str, Any]]

# A fuller index is slow to say that a key is missing. This one takes 27 to 53 bytes a key.
_MAX_LOAD = 0.6


class Store:
    """Columns with an entry for each key, and an index that tells which.

    The first `size` entries are in use, with no gaps. Keys come as contiguous vectors of int64, and
    a method that changes the store takes each key once. Ctrl-C leaves no key half added or removed.
    """

    def __init__(self, **columns: Column) -> None:
        self.size, self.columns = 0, {"keys": Column("int64"), **columns}
        self._index = _new_index(0)

    def __getitem__(self, name: str) -> np.ndarray:
        """A column's entries for all the keys, without a copy."""
        return self.columns[name].array[: self.size]

    def contains(self, keys: np.ndarray) -> np.ndarray:
        return _loops.index.find(self._index, keys) >= 0

    def read(self, keys: np.ndarray, names: Iterable[str]) -> Columns:
        """These columns, for those of the keys that are here."""
        rows = _loops.index.find(self._index, keys)
        rows = rows[rows >= 0]
        return {name: self.columns[name].array.take(rows, 0) for name in names}

    def look_up(self, keys: np.ndarray, initial: InitialRows) -> np.ndarray:
        """The "values" of each key, or its initial row. It does not fail during a change."""
        values, halves = self.columns["values"].array, None
        if values.itemsize == 2:
            values, halves = values.view(np.uint16), _values_of_bits(values.dtype)
        out = arrays.empty((len(keys), values.shape[1]), initial.dtype)
        _loops.rows.look_up(out, keys, self._index, values, halves, *initial.arguments)
        return out

    def put(self, columns: Columns, new_columns: NewColumns = lambda _: {}) -> None:
        """Writes these columns, of which one is "keys", and adds the keys that are not here."""

        def whole(positions: np.ndarray) -> dict[str, Any]:
            chosen = slice(None) if len(positions) == len(columns["keys"]) else positions
            return {**new_columns(positions), **{name: x[chosen] for name, x in columns.items()}}

        old_size, rows = self.size, self._find_or_add(columns["keys"], whole)
        if (is_old := rows < old_size).any():
            for name in columns.keys() - {"keys"}:
                self.columns[name].array[rows[is_old]] = columns[name][is_old]

    def update(
        self,
        keys: np.ndarray,
        new_columns: NewColumns,
        function: Callable[[Columns, np.ndarray], Any],
    ) -> Any:
        """Adds the keys that are not here, and calls `function` to change entries in place.

        It gets each column's array, and the place of each key in those.
        """
        rows = self._find_or_add(keys, new_columns)
        return function({name: column.array for name, column in self.columns.items()}, rows)

    def remove(self, keys: np.ndarray) -> None:
        """Removes those of the keys that are here, and moves the last entries into the gaps."""
        rows = _loops.index.find(self._index, keys)
        rows = rows[rows >= 0]
        size = self.size - len(rows)
        gaps, moved = rows[rows < size], np.setdiff1d(np.arange(size, self.size), rows, True)

        def finish() -> None:
            _loops.index.erase(self._index, keys)
            for column in self.columns.values():
                column.array[gaps] = column.array[moved]
            _loops.index.insert(self._index, self.columns["keys"].array[gaps], gaps)
            self.size = size

        _to_the_end(finish)

    def clear(self, capacity: int) -> None:
        """Removes every key, and makes room for `capacity` new ones."""
        self._index, self.size = _new_index(capacity), 0
        for column in self.columns.values():
            column.clear(capacity)

    def reserve(self, count: int) -> None:
        """Makes room for `count` keys in all. If there is none, it raises with nothing changed."""
        for column in self.columns.values():
            if count > len(column.array):
                column.reserve(count, self.size)

    def filled(self, column: Column, capacity: int) -> Column:
        """Gives a new column room, and its default for the keys that are here."""
        column.reserve(max(self.size, capacity), 0)
        column.array[: self.size] = column.default
        return column

    def _find_or_add(self, keys: np.ndarray, new_columns: NewColumns) -> np.ndarray:
        rows = _loops.index.find(self._index, keys)
        if not len(positions := (rows < 0).nonzero()[0]):
            return rows
        start, end, new_keys = self.size, self.size + len(positions), keys[positions]
        self.reserve(end)
        if end > _MAX_LOAD * len(self._index):
            index = _new_index(end)
            _loops.index.insert(index, self["keys"], np.arange(start))
            self._index = index
        given = {**new_columns(positions), "keys": new_keys}
        for name, column in self.columns.items():
            column.array[start:end] = given.get(name, column.default)
        rows[positions] = new_rows = np.arange(start, end)

        def finish() -> None:
            _loops.index.insert(self._index, new_keys, new_rows)
            self.size = end

        _to_the_end(finish)
        return rows


def _new_index(count: int) -> np.ndarray:
    return np.zeros((2 ** int(count / _MAX_LOAD + 1).bit_length(), 2), np.int64)


def as_keys(keys: Any) -> np.ndarray:
    """An array that is read-only or not contiguous would make the loops compile again."""
    return np.require(keys, np.int64, ["C", "A", "W"])


def last_places(keys: np.ndarray) -> np.ndarray:
    """Where each distinct key occurs for the last time, in order."""
    return len(keys) - 1 - _loops.index.unique(keys[::-1].copy())[0][::-1]


def _to_the_end(finish: Callable[[], None]) -> None:
    """Calls a function that may be repeated, and again if it is interrupted."""
    try:
        finish()
    except BaseException:
        finish()
        raise


@functools.cache
def _values_of_bits(dtype: np.dtype) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
