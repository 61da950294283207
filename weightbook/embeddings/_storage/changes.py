"""Takes what has changed out of a dynamic table, for a delta."""

from collections.abc import Iterator

import numpy as np

from weightbook.embeddings._storage import checks, transfer
from weightbook.embeddings._storage.schema import Chunk
from weightbook.embeddings._table.store import Store
from weightbook.embeddings._table.table import ROWS, ChangeLog, Delta, Table


class Sender:
    """One table's part of a delta. The log forgets no change before `commit`.

    A row that another thread changes meanwhile is sent again with the next delta.
    """

    def __init__(self, table: Table, is_full: bool, starts_series: bool) -> None:
        self._table, self._keys, self._removed = table, None, np.zeros(0, np.int64)
        self.header = transfer.rows_only_header(table)
        with table.lock.unchanged:
            if starts_series or table.changes is None:
                table.changes = ChangeLog()
            self._log = table.changes
            if not is_full:
                keys = np.unique(np.concatenate([store["keys"] for store in self._log.stores]))
                is_here = table.rows.contains(keys)
                self._keys, self._removed = keys[is_here], keys[~is_here]
            self._log.stores.append(Store())

    def chunks(self) -> Iterator[Chunk]:
        """The rows of all workers. Every worker must read to the end."""
        for chunk in transfer.all_chunks(self._table, self.header, ROWS, self._keys):
            checks.check_finite(chunk["values"], self._table.name)
            yield ROWS, chunk

    def removed(self) -> np.ndarray:
        """The removed keys of all workers."""
        return self._table.partition.joined(self._removed)

    def commit(self, delta: Delta) -> None:
        """Makes the next delta hold only what has changed since this one."""
        self._log.since = delta
        del self._log.stores[:-1]


def logged(table: Table) -> int:
    """How many entries the logs of all workers have."""
    stores = table.changes.stores if table.changes else []
    return int(table.partition.total(sum(store.size + 1 for store in stores)))
