"""Takes what has changed out of a dynamic table, and puts it into another."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.embeddings._storage import transfer
from weightbook.embeddings._storage.schema import Header
from weightbook.embeddings._table.table import ROWS, Delta, Table

Columns = dict[str, np.ndarray]


class Sender:
    """One table's part of a delta. Creating it starts the log for the next one.

    Use this inside `eagerly_on_host`. Rows are read after the log has been restarted, so one that
    another thread changes meanwhile is sent again with the next delta.
    """

    def __init__(self, table: Table, header: Header, is_full: bool) -> None:
        self._table, self._header, self._is_full = table, header, is_full
        self._removed = [np.zeros(0, np.int64)]
        with table.lock.held():
            self._changed = table.changes.restart()

    def chunks(self) -> Iterator[Columns]:
        """The rows of all workers. Every worker must read to the end."""
        table, header = self._table, self._header
        if self._is_full:
            return transfer.all_chunks(table, header, ROWS)
        return transfer.gather_chunks(table, self._own_chunks(), header, ROWS)

    def removed(self) -> np.ndarray:
        """The removed keys of all workers. Call this after `chunks`."""
        return np.asarray(self._table.partition.all_gather(np.concatenate(self._removed)))

    def undo(self) -> None:
        """Keeps the changes for the next delta, since this one was not written."""
        self._table.changes.add(self._changed)
        if self._is_full:
            self._table.changes.stop()

    def _own_chunks(self) -> Iterator[dict[str, tf.Tensor]]:
        store, changed, size = self._table.rows, self._changed.numpy(), self._header.chunk_size
        for start in range(0, len(changed), size):
            keys = changed[start : start + size]
            with self._table.lock.held():
                rows = store.find(tf.constant(keys)).numpy()
                present = tf.constant(rows[rows >= 0])
                columns = {name: store.read(name, present) for name in self._header.columns(ROWS)}
            self._removed.append(keys[rows < 0])
            yield columns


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
        transfer.check_range(self._table, values, source)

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
