"""Takes what has changed out of a dynamic table, and puts it into another."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.embeddings._storage import checks, transfer
from weightbook.embeddings._storage.schema import Header
from weightbook.embeddings._table.lock import Lock
from weightbook.embeddings._table.resources import Column, HashTable
from weightbook.embeddings._table.table import ROWS, ChangeLog, Delta, Table
from weightbook.embeddings._table.tracing import traced_once

Columns = dict[str, np.ndarray]


class Sender:
    """One table's part of a delta. Creating it starts the log for the next one.

    Use this inside `eagerly_on_host`. A row that another thread changes meanwhile is sent again
    with the next delta.
    """

    def __init__(self, table: Table, header: Header, is_full: bool) -> None:
        self._table, self._header, self._is_full = table, header, is_full
        if is_full:
            table.changes.stop()
        columns = {name: table.rows.columns[name] for name in header.columns(ROWS)}
        self._rows, self._removed = _take(table.changes, table.rows.index, columns, table.lock)

    def chunks(self) -> Iterator[Columns]:
        """The rows of all workers. Every worker must read to the end."""
        if self._is_full:
            return transfer.all_chunks(self._table, self._header, ROWS)
        rows, size = {name: x.numpy() for name, x in self._rows.items()}, self._header.chunk_size
        starts = range(0, len(rows["keys"]), size)
        own = ({name: x[start : start + size] for name, x in rows.items()} for start in starts)
        return transfer.gather_chunks(self._table, own, self._header, ROWS)

    def removed(self) -> np.ndarray:
        """The removed keys of all workers."""
        return self._table.partition.all_gather(self._removed).numpy()

    def undo(self) -> None:
        """Keeps the changes for the next delta, since this one was not written."""
        self._table.changes.add(tf.concat([self._rows["keys"], self._removed], 0))
        if self._is_full:
            self._table.changes.stop()


@traced_once
def _take(log: ChangeLog, index: HashTable, columns: dict[str, Column], lock: Lock) -> Any:
    """The columns for the logged keys that have a row, and the other logged keys."""
    with lock.held():
        keys = log.restart()
        rows = index.find(keys)
        return {name: x.read(rows[rows >= 0]) for name, x in columns.items()}, keys[rows < 0]


class Receiver:
    """What `apply_delta` does to a dynamic table. Lookups wait for one chunk at the most."""

    def __init__(self, table: Table) -> None:
        self._table = table

    @property
    def last_delta(self) -> Delta | None:
        return self._table.last_delta

    @last_delta.setter
    def last_delta(self, delta: Delta | None) -> None:
        self._table.last_delta = delta

    def check(self, values: np.ndarray, source: str) -> None:
        checks.check_range(self._table, values, source)

    def replace(self, chunks: Callable[[], Iterable[Columns]], count: int) -> None:
        before, kept = self._table.rows.index.keys().numpy(), [np.zeros(0, np.int64)]
        for chunk in chunks():
            transfer.put(self._table, ROWS, chunk)
            kept.append(chunk["keys"] if len(before) else kept[0])
        transfer.remove(self._table, np.setdiff1d(before, np.concatenate(kept), assume_unique=True))

    def change(self, chunks: Callable[[], Iterable[Columns]], removed: Any) -> None:
        for chunk in chunks():
            transfer.put(self._table, ROWS, chunk)
        if len(removed):
            transfer.remove(self._table, removed)
