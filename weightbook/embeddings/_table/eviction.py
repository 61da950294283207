"""Eviction rules: which keys a table drops when it holds more than `max_size`.

A rule gives each key a score, and the keys with the lowest scores are dropped. To add a rule,
write its function here and list it in `RULES`. `DynamicEmbedding(eviction=NAME)` then accepts it,
on any number of workers. Describe it in that class's docstring and in docs/embeddings.md.
"""

from collections.abc import Callable, Sequence

import numpy as np

from weightbook.embeddings import _loops
from weightbook.embeddings._table.table import ROWS, WAITING, Table

# A rule takes two int64 vectors: in how many training steps each key has occurred (below 2^31),
# and the number of the last such step. It returns an int64 score for each key. Each worker scores
# only its own keys, so a key's score must not depend on the other keys.
Rule = Callable[[np.ndarray, np.ndarray], np.ndarray]


def by_age(counts: np.ndarray, last_steps: np.ndarray) -> np.ndarray:
    """Drops the least recently used keys. Among equally old ones, the rarest go first."""
    return last_steps * 2**31 + counts


def by_frequency(counts: np.ndarray, last_steps: np.ndarray) -> np.ndarray:
    """Drops the least frequently used keys. Among equally rare ones, the oldest go first."""
    return counts * 2**32 + last_steps


RULES: dict[str, Rule] = {"age": by_age, "frequency": by_frequency}

# An eviction scores every row. So that a full table does not pay for that in every step, it goes
# below the limit by one part in this many.
_HEADROOM_DIVISOR = 32
# This many keys may wait for admission for each key that may have a row. Some limit is needed to
# bound the memory, and it can be generous because a waiting key has no values and no slots.
_WAITING_PER_ROW = 4


def evict(tables: Sequence[Table]) -> None:
    """Drops keys from each table whose workers together hold more than its `max_size`.

    The same keys are dropped whatever the number of workers and shards. The tables share their
    collectives, and so must all be spread over the same workers.
    """
    limits = {
        (table, part): table.options.max_size * (1 if part == ROWS else _WAITING_PER_ROW)
        for table in tables
        if table.options.max_size
        for part in table.stores
    }
    if not limits:
        return
    totals = tables[0].partition.total([table.stores[part].size for table, part in limits])
    excesses = [
        (table, part, int(total) - (limit - limit // _HEADROOM_DIVISOR))
        for ((table, part), limit), total in zip(limits.items(), totals, strict=True)
        if total > limit
    ]
    if not excesses:
        return
    # The lowest scores of a whole table are among the lowest of each worker.
    own = [np.insert(_candidates(*each), 2, i, 1) for i, each in enumerate(excesses)]
    scores, keys, numbers = tables[0].partition.joined(np.concatenate(own)).T
    for i, (table, part, count) in enumerate(excesses):
        _drop(table, part, _lowest(scores[numbers == i], keys[numbers == i], count)[1])


def _candidates(table: Table, part: str, count: int) -> np.ndarray:
    """The score and the key of this worker's `count` lowest rows."""
    store, rule = table.stores[part], by_age if part == WAITING else RULES[table.options.eviction]
    with table.lock.unchanged:
        counts, last_steps = store["usage"].T
        scores = rule(np.minimum(counts, 2**31 - 1), last_steps)
        return np.stack(_lowest(scores, store["keys"], count), 1)


def _drop(table: Table, part: str, keys: np.ndarray) -> None:
    with table.lock:
        table.remove(part, keys)
        if part == ROWS and RULES[table.options.eviction] is by_frequency:
            # Every count halves each time that the table has dropped as many keys as it may hold.
            # Otherwise keys that were popular long ago would keep out those that are popular now.
            # Measured in dropped keys, this suits any size of table, and waits while all keys fit.
            halvings, table.evicted = divmod(table.evicted + len(keys), table.options.max_size or 1)
            if halvings:
                table.rows["usage"][:, 0] >>= min(halvings, 63)


def _lowest(scores: np.ndarray, keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` lowest scores, and their keys.

    The keys' hashes break ties, so that the order of the rows plays no part. The salt makes these
    hashes independent of the ones that choose a key's shard.
    """
    if count >= len(scores):
        return scores, keys
    threshold = np.partition(scores, count)[count]
    below, tied = np.flatnonzero(scores < threshold), np.flatnonzero(scores == threshold)
    hashes, lacking = _loops.index.hashes(keys[tied], 1).view(np.int64), count - len(below)
    chosen = np.concatenate([below, tied[np.argpartition(hashes, lacking)[:lacking]]])
    return scores[chosen], keys[chosen]
