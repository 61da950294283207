"""Expiry: a key is forgotten once it has not occurred for `max_age` training steps.

Looking at every key in every step would make a step as slow as the table is large. So a scan now
and then lists the keys that may expire before the next scan, and a step looks only at those.
"""

import tensorflow as tf

from weightbook.embeddings._table import usage
from weightbook.embeddings._table.table import Table

# So many scans are made in `max_age` steps.
_SCANS_PER_LIFETIME = 32


def expire(table: Table, step: tf.Tensor) -> None:
    """Call this at the end of each step."""
    max_age = table.limits["max_age"]
    period = tf.maximum(max_age // _SCANS_PER_LIFETIME, 1)

    def scan() -> bool:
        for part, store in table.stores.items():
            rows = tf.range(store.size())
            pairs = tf.stack([store.read("keys", rows), usage.read(store, rows)[1]], 1)
            table.expiring[part].assign(pairs[pairs[:, 1] < step + period - max_age])
        table.next_scan.assign(step + period)
        return True

    tf.cond(step >= table.next_scan.read(), scan, lambda: False)
    for part, store in table.stores.items():
        listed = table.expiring[part].view()
        is_due = listed[:, 1] <= step - max_age
        table.expiring[part].assign(listed[~is_due])
        # A listed key may have been removed since the scan, or have occurred again.
        keys = listed[is_due][:, 0]
        rows = store.find(keys)
        last_steps = usage.read(store, tf.maximum(rows, 0))[1]
        table.remove(part, keys[(rows >= 0) & (last_steps <= step - max_age)])
