"""Expiry: a key is forgotten once it has not occurred for `max_age` training steps.

Looking at every key in every step would make a step as slow as the table is large. So a scan now
and then lists the keys that may expire before the next scan, and a step looks only at those.
"""

import numpy as np

from weightbook.embeddings._table.table import Table

# So many scans are made in `max_age` steps.
_SCANS_PER_LIFETIME = 32


def expire(table: Table, max_age: int) -> None:
    """Call this at the end of each step."""
    too_old = table.step - max_age
    if table.step >= table.next_scan:
        period = max(max_age // _SCANS_PER_LIFETIME, 1)
        for part, store in table.stores.items():
            last_steps = store["usage"][:, 1]
            chosen = np.flatnonzero(last_steps < too_old + period)
            chosen = chosen[np.argsort(last_steps[chosen])]
            table.expiring[part] = np.stack([store["keys"][chosen], last_steps[chosen]])
        table.next_scan = table.step + period
    for part, store in table.stores.items():
        keys, last_steps = table.expiring[part]
        if due := np.searchsorted(last_steps, too_old, "right"):
            # A listed key may have been removed since the scan, or have occurred again.
            found = store.read(keys[:due], ["keys", "usage"])
            table.remove(part, found["keys"][found["usage"][:, 1] <= too_old])
            table.expiring[part] = table.expiring[part][:, due:]
