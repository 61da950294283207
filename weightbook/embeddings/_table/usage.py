"""Counts how often and how recently each key was trained. The limits of a table read this.

The column "usage" holds two numbers for each key: in how many training steps it has occurred, and
the number of the last such step.
"""

from typing import Any

import tensorflow as tf

from weightbook.embeddings._table.resources import Column
from weightbook.embeddings._table.store import Store


def new_column() -> Column:
    return Column(tf.int64, (2,))


def entries(counts: tf.Tensor, last_step: Any) -> tf.Tensor:
    """Values for the column, for keys that have these counts and were all last seen in one step."""
    return tf.stack([counts, tf.zeros_like(counts) + last_step], 1)


def read(store: Store, rows: tf.Tensor) -> list[tf.Tensor]:
    """The count and the last step of each row."""
    return tf.unstack(store.read("usage", rows), num=2, axis=1)


def record(store: Store, rows: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    """Records that these rows occur in `step`, and returns their new counts."""
    counts = store.read("usage", rows)[:, 0] + 1
    store.write(rows, {"usage": entries(counts, step)})
    return counts
