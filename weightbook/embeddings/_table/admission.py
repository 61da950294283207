"""Admission: a key gets a row only once it has occurred in `admit_after` training steps.

Until then it is in the table's `WAITING` store, which keeps only its counters.
"""

import tensorflow as tf

from weightbook.embeddings._table import usage
from weightbook.embeddings._table.store import Columns
from weightbook.embeddings._table.table import WAITING, Table


def admit(table: Table, batch: Columns, step: tf.Tensor) -> Columns:
    """Counts the keys of a batch that have no row, and drops those that must wait longer.

    The result also has the column "usage", with the counters that a newly admitted key had before
    this step.
    """
    waiting, admit_after = table.stores[WAITING], table.limits["admit_after"]
    has_row = table.rows.find(batch["keys"]) >= 0
    positions = tf.where(~has_row)
    candidates = tf.gather(batch["keys"], positions[:, 0])
    counts = usage.record(waiting, waiting.find_or_append(candidates, lambda _: {}), step)
    waiting.remove(candidates[counts >= admit_after])

    counts = tf.scatter_nd(positions, counts, tf.shape(has_row, tf.int64))
    kept = tf.where(has_row | (counts >= admit_after))[:, 0]
    batch = {**batch, "usage": usage.entries(counts - 1, step)}
    return {name: tf.gather(values, kept) for name, values in batch.items()}
