"""Admission: a key gets a row only once it has occurred in `admit_after` training steps.

Until then it is in the table's `WAITING` store, which keeps only its counters.
"""

import numpy as np

from weightbook.embeddings._table.store import Columns, Store
from weightbook.embeddings._table.table import WAITING, Table


def admit(table: Table, batch: Columns) -> Columns:
    """Counts the keys of a batch that have no row, and drops those that must wait longer.

    The result also has the column "usage", with the counts that a newly admitted key had before
    this step.
    """
    waiting, is_kept = table.stores[WAITING], table.rows.contains(batch["keys"])
    positions = np.flatnonzero(~is_kept)
    keys, usage = batch["keys"][positions], np.zeros((len(is_kept), 2), np.int64)
    counts = record_use(waiting, waiting.find_or_add(keys), table.step)
    is_kept[positions] = is_admitted = counts >= table.options.admit_after
    usage[positions, 0] = counts - 1
    waiting.remove(keys[is_admitted])
    return {name: values[is_kept] for name, values in {**batch, "usage": usage}.items()}


def record_use(store: Store, places: np.ndarray, step: int) -> np.ndarray:
    """Records that these keys occur in `step`, and returns their new counts."""
    usage = store["usage"]
    usage[places, 0] = counts = usage[places, 0] + 1
    usage[places, 1] = step
    return counts
