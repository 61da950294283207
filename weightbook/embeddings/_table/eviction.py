"""Counts how often and how lately keys are seen, and evicts by that."""

from typing import Any

import tensorflow as tf

from weightbook.embeddings._table import hashing as _keys
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.resources import Column
from weightbook.embeddings._table.store import Store

POLICIES = "age", "frequency"
# An eviction looks at every row, so it frees this fraction of the limit in advance.
_SPARE = 32


def column() -> Column:
    """For each key, in how many steps it was seen, and the last of them."""
    return Column(tf.int64, (2,))


def of(counts: tf.Tensor, step: Any) -> tf.Tensor:
    return tf.stack([counts, tf.zeros_like(counts) + step], 1)


def count(store: Store, rows: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    """Records a sighting of each row, and gives their numbers of sightings."""
    counts = store.read("usage", rows)[:, 0] + 1
    store.write(rows, {"usage": of(counts, step)})
    return counts


def evict(store: Store, partition: Partition, limit: int, policy: str) -> None:
    """Brings the workers' stores to at most `limit` keys in all. Who holds a key plays no part."""
    total = partition.total(store.size())

    def shrink() -> bool:
        excess, rows = total - (limit - limit // _SPARE), tf.range(store.size())
        keys, (counts, steps) = (
            store.read("keys", rows),
            tf.unstack(store.read("usage", rows), 2, 1),
        )
        counts = tf.minimum(counts, 2**31 - 1)
        scores = steps * 2**31 + counts if policy == "age" else counts * 2**32 + steps
        if partition.is_split:
            own = _lowest(scores, keys, tf.minimum(excess, store.size()))
            pairs = partition.gather(tf.gather(tf.stack([scores, keys], 1), own))
            scores, keys = tf.unstack(pairs, 2, 1)
        store.remove(tf.gather(keys, _lowest(scores, keys, excess)))
        return True

    tf.cond(total > limit, shrink, lambda: False)


def _lowest(scores: tf.Tensor, keys: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """The places of the `count` lowest scores. The keys' hashes break ties."""
    bound = _bound(scores, count)
    below, tied = tf.where(scores < bound)[:, 0], tf.where(scores == bound)[:, 0]
    hashes = tf.bitcast(_keys.mixed(tf.gather(keys, tied), salt=1), tf.int64)
    chosen = hashes < _bound(hashes, count - tf.size(below, tf.int64))
    return tf.concat([below, tied[chosen]], 0)


def _bound(values: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """The value that follows the `count` lowest."""
    padded = tf.concat([values, tf.constant([tf.int64.max], tf.int64)], 0)
    return tf.raw_ops.NthElement(input=padded, n=tf.cast(count, tf.int32))
