"""Eviction rules: which keys a table drops when it holds more than `max_size`.

A rule gives each key a score, and the keys with the lowest scores are dropped. To add a rule,
write its function here and list it in `RULES`. `DynamicEmbedding(eviction=NAME)` then accepts it,
on any number of workers. Describe it in that class's docstring and in docs/embeddings.md.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from weightbook.embeddings._table import hashing, usage
from weightbook.embeddings._table.table import ROWS, WAITING, Table
from weightbook.embeddings._table.tracing import traced_once

# A rule takes two int64 vectors: in how many training steps each key has occurred (below 2^31),
# and the number of the last such step. It returns an int64 score for each key. Each worker scores
# only its own keys, so a key's score must not depend on the other keys.
Rule = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def by_age(counts: tf.Tensor, last_steps: tf.Tensor) -> tf.Tensor:
    """Drops the least recently used keys. Among equally old ones, the rarest go first."""
    return last_steps * 2**31 + counts


def by_frequency(counts: tf.Tensor, last_steps: tf.Tensor) -> tf.Tensor:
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
    stores = [(t, part) for t in tables if t.options.max_size for part in t.stores]
    if not stores:
        return
    partition = tables[0].partition
    limits = [t.limits["max_size"] * (1 if p == ROWS else _WAITING_PER_ROW) for t, p in stores]
    limits = tf.constant(limits, tf.int64)
    totals = partition.all_reduce(tf.stack([table.stores[part].size() for table, part in stores]))

    def shrink() -> bool:
        excess = totals - (limits - limits // _HEADROOM_DIVISOR)
        excesses = tf.unstack(tf.where(totals > limits, excess, 0))
        rules = [by_age if part == WAITING else RULES[t.options.eviction] for t, part in stores]
        candidates = [
            _candidates(table, part, rule, count)
            for (table, part), rule, count in zip(stores, rules, excesses, strict=True)
        ]
        if partition.is_split:
            # The lowest scores of a whole table are among the lowest of each worker.
            numbered = [
                tf.pad(x, [[0, 0], [0, 1]], constant_values=i) for i, x in enumerate(candidates)
            ]
            joined = partition.all_gather(tf.concat(numbered, 0))
            numbers = tf.cast(joined[:, 2], tf.int32)
            candidates = tf.dynamic_partition(joined[:, :2], numbers, len(stores))
        for (table, part), *rest in zip(stores, rules, excesses, candidates, strict=True):
            _drop(table, part, *rest)
        return True

    tf.cond(tf.reduce_any(totals > limits), shrink, lambda: False)


@traced_once
def _candidates(table: Table, part: str, rule: Rule, count: tf.Tensor) -> tf.Tensor:
    """The score and the key of this worker's `count` lowest rows."""
    store = table.stores[part]

    def lowest() -> tf.Tensor:
        with table.lock.held():
            rows = tf.range(store.size())
            keys, (counts, last_steps) = store.read("keys", rows), usage.read(store, rows)
        scores = rule(tf.minimum(counts, 2**31 - 1), last_steps)
        chosen = _lowest(scores, keys, tf.minimum(count, tf.size(keys, tf.int64)))
        return tf.stack([tf.gather(scores, chosen), tf.gather(keys, chosen)], 1)

    return tf.cond(count > 0, lowest, lambda: tf.zeros([0, 2], tf.int64))


@traced_once
def _drop(table: Table, part: str, rule: Rule, count: tf.Tensor, candidates: tf.Tensor) -> Any:
    def drop() -> bool:
        scores, keys = tf.unstack(candidates, num=2, axis=1)
        with table.lock.writing():
            table.remove(part, tf.gather(keys, _lowest(scores, keys, count)))
            if part == ROWS and rule is by_frequency:
                _decay(table, count)
        return True

    return tf.cond(count > 0, drop, lambda: False)


def _decay(table: Table, dropped: tf.Tensor) -> None:
    """Halves every count each time that the table has dropped as many keys as it may hold.

    Otherwise keys that were popular long ago would keep out those that are popular now. Measured
    in dropped keys, the decay suits any size of table and of batch, and waits while all keys fit.
    """
    evicted, period = table.evicted.read() + dropped, table.limits["max_size"]
    table.evicted.assign(evicted % period)

    def halve() -> bool:
        rows = tf.range(table.rows.size())
        counts, last_steps = usage.read(table.rows, rows)
        counts = tf.bitwise.right_shift(counts, tf.minimum(evicted // period, 63))
        table.rows.write(rows, {"usage": usage.entries(counts, last_steps)})
        return True

    tf.cond(evicted >= period, halve, lambda: False)


def _lowest(scores: tf.Tensor, keys: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """The positions of the `count` lowest scores.

    The keys' hashes break ties, so that the order of the rows plays no part. The salt makes these
    hashes independent of the ones that choose a key's shard.
    """
    threshold = _nth_lowest(scores, count)
    below, tied = tf.where(scores < threshold)[:, 0], tf.where(scores == threshold)[:, 0]
    hashes = tf.bitcast(hashing.splitmix64(tf.gather(keys, tied), salt=1), tf.int64)
    is_chosen = hashes < _nth_lowest(hashes, count - tf.size(below, tf.int64))
    return tf.concat([below, tied[is_chosen]], 0)


def _nth_lowest(values: tf.Tensor, n: tf.Tensor) -> tf.Tensor:
    """`sorted(values)[n]`, without sorting. One place past the end is the largest int64."""
    padded = tf.concat([values, tf.constant([tf.int64.max], tf.int64)], 0)
    return tf.raw_ops.NthElement(input=padded, n=tf.cast(n, tf.int32))
