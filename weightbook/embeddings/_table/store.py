"""A growing set of rows, found by key."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from weightbook.embeddings import _loops
from weightbook.embeddings._table import columns as arrays
from weightbook.embeddings._table.columns import Column
from weightbook.embeddings._table.initial_rows import Initial
from weightbook.embeddings._table.threads import Job

# An array with an entry for each of some keys, by the name of its column.
Columns = dict[str, np.ndarray]
# Reads some rows from the start on each call, a chunk at a time.
Chunks = Callable[[], Iterable[Columns]]
# Takes the positions of the new keys among some keys, and those keys. Returns any of their columns.
NewColumns = Callable[[np.ndarray, np.ndarray], Mapping[str, Any]]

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

    def other_keys(self, keys: np.ndarray) -> np.ndarray:
        """The keys that are here, and not among these."""
        rows = _loops.index.find(self._index, keys)
        return np.delete(self["keys"], rows[rows >= 0])

    def read(self, keys: np.ndarray, names: Iterable[str]) -> Columns:
        """These columns, for those of the keys that are here."""
        rows = _loops.index.find(self._index, keys)
        rows = rows[rows >= 0]
        return {name: self.columns[name].array.take(rows, 0) for name in names}

    def lookup_job(self, keys: np.ndarray, initial: Initial) -> Job:
        """For `rows.look_up`. Its first array gets each key's "values", or its initial row."""
        values = self.columns["values"].array
        halves = _values_of_bits(values.dtype)
        out = arrays.empty((len(keys), values.shape[1]), initial.dtype)
        values = values.view(np.uint16) if len(halves) else values
        return out, keys, self._index, values, *initial.arguments, halves

    def put(self, columns: Columns, new_columns: NewColumns = lambda *_: {}) -> None:
        """Writes these columns, of which one is "keys", and adds the keys that are not here."""

        def whole(positions: np.ndarray, keys: np.ndarray) -> dict[str, Any]:
            chosen = slice(None) if len(positions) == len(columns["keys"]) else positions
            return {
                **new_columns(positions, keys),
                **{name: x[chosen] for name, x in columns.items()},
            }

        old_size, rows = self.size, self.find_or_add(columns["keys"], whole)
        if (is_old := rows < old_size).any():
            for name in columns.keys() - {"keys"}:
                self.columns[name].array[rows[is_old]] = columns[name][is_old]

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

    def find_or_add(self, keys: np.ndarray, new_columns: NewColumns = lambda *_: {}) -> np.ndarray:
        """Adds the keys that are not here, and gives the places of all of them in the columns.

        Those are for changing entries in place, and hold until a key is removed.
        """
        rows, positions = _loops.index.find_or_number(self._index, keys, self.size)
        if not len(positions):
            return rows
        start, end, new_keys = self.size, self.size + len(positions), keys[positions]
        self.reserve(end)
        if end > _MAX_LOAD * len(self._index):
            index = _new_index(end)
            _loops.index.insert(index, self["keys"], np.arange(start))
            self._index = index
        given = {**new_columns(positions, new_keys), "keys": new_keys}
        for name, column in self.columns.items():
            column.array[start:end] = given.get(name, column.default)

        def finish() -> None:
            _loops.index.insert(self._index, new_keys, rows[positions])
            self.size = end

        _to_the_end(finish)
        return rows


def _new_index(count: int) -> np.ndarray:
    index = arrays.lasting((2 ** int(count / _MAX_LOAD + 1).bit_length(), 2), np.int64)
    index[:] = 0
    return index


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
    """The value of each pattern of a half float. It is empty for other types."""
    if dtype.itemsize > 2:
        return np.zeros(0, np.float32)
    with np.errstate(invalid="ignore"):
        return np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
