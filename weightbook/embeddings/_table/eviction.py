"""Eviction rules: which keys a table drops when it holds more than `max_size`.

A rule gives each key a score, and the keys with the lowest scores are dropped. To add a rule,
write its function here and list it in `RULES`. `DynamicEmbedding(eviction=NAME)` then accepts it,
on any number of workers. Describe it in that class's docstring and in docs/embeddings.md.
"""

from collections.abc import Callable

import tensorflow as tf

from weightbook.embeddings._table import hashing, usage
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.store import Store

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


def evict(store: Store, partition: Partition, limit: int, rule: Rule) -> None:
    """Drops keys if the stores of all workers together hold more than `limit`.

    The same keys are dropped whatever the number of workers and shards.
    """
    total = partition.all_reduce(store.size())

    def shrink() -> bool:
        excess = total - (limit - limit // _HEADROOM_DIVISOR)
        rows = tf.range(store.size())
        keys, (counts, last_steps) = store.read("keys", rows), usage.read(store, rows)
        scores = rule(tf.minimum(counts, 2**31 - 1), last_steps)
        if partition.is_split:
            # The lowest scores of the whole table are among the lowest of each worker.
            candidates = _lowest(scores, keys, tf.minimum(excess, store.size()))
            pairs = partition.all_gather(tf.gather(tf.stack([scores, keys], 1), candidates))
            scores, keys = tf.unstack(pairs, num=2, axis=1)
        store.remove(tf.gather(keys, _lowest(scores, keys, excess)))
        return True

    tf.cond(total > limit, shrink, lambda: False)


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
