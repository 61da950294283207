"""Sends keys to the workers that own them, and gathers what the workers hold."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.distribute import _collectives, _wire
from weightbook.distribute._world import World
from weightbook.embeddings import _keys


@dataclasses.dataclass(frozen=True)
class Partition:
    """Shard s belongs to worker `s % workers`. With one worker nothing here communicates."""

    world: World  # One in which each worker counts once.
    shards: int

    @property
    def is_split(self) -> bool:
        return self.world.workers > 1

    @property
    def own_shards(self) -> range:
        return range(self.world.worker, self.shards, self.world.workers)

    def owner_of(self, keys: Any) -> tf.Tensor:
        return _keys.shard_of(keys, self.shards) % self.world.workers

    def owned(self, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The rows whose "keys" are this worker's."""
        if not self.is_split:
            return columns
        own = self.owner_of(columns["keys"]).numpy() == self.world.worker
        return {name: values[own] for name, values in columns.items()}

    def total(self, value: Any, op: str = "Add") -> tf.Tensor:
        value = tf.convert_to_tensor(value)
        return tf.ensure_shape(_wire.reduce(self.world, value, op), value.shape)

    def gather(self, rows: Any) -> tf.Tensor:
        """All workers' rows, in the order of the workers."""
        rows = tf.convert_to_tensor(rows)
        if not self.is_split:
            return rows
        if rows.dtype == tf.string:
            return _texts(*map(self.gather, _bytes(rows)))
        return _collectives.gather_rows(self.world, rows)[0]

    def gather_text(self, text: str) -> list[str]:
        return [each.decode() for each in self.gather([text]).numpy()]

    def send(
        self, keys: tf.Tensor, rows: tf.Tensor, texts: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        """The keys that any worker has for this one, each with its row and its string."""
        order, counts = self._route(keys)
        numbers = [tf.gather(keys, order)]
        if texts is not None:
            data, lengths = _bytes(tf.gather(texts, order))
            numbers.append(lengths)
        # Keys and rows travel as one matrix of words, since each collective is a round trip.
        rows = tf.gather(rows, order)
        parts = [tf.stack(numbers, 1), rows]
        widths = [part.shape[1] * part.dtype.size // 4 for part in parts]
        words = [
            tf.reshape(tf.bitcast(x, tf.int32), [-1, n]) for x, n in zip(parts, widths, strict=True)
        ]
        arrived = tf.split(self._deal(tf.concat(words, 1), counts), widths, 1)
        own, rows = (_from_words(x, part) for x, part in zip(arrived, parts, strict=True))
        if texts is not None:
            groups = tf.split(lengths, counts, num=self.world.workers)
            sizes = tf.stack([tf.reduce_sum(group) for group in groups])
            texts = _texts(self._deal(data, sizes), own[:, 1])
        return own[:, 0], rows, texts

    def fetch(self, keys: tf.Tensor, read: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """`read(keys)`, with each key read by its owner."""
        keys, places = tf.unique(keys)
        order, counts = self._route(keys)
        asked, asked_counts = _collectives.exchange_rows(self.world, tf.gather(keys, order), counts)
        rows = self._deal(read(asked), asked_counts)
        return tf.gather(rows, tf.gather(tf.math.invert_permutation(order), places))

    def _route(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """An order that groups the keys by their owners, and how many each has."""
        groups = tf.dynamic_partition(
            tf.range(tf.size(keys)), self.owner_of(keys), self.world.workers
        )
        return tf.concat(groups, 0), tf.stack([tf.size(group, tf.int64) for group in groups])

    def _deal(self, rows: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        return _collectives.exchange_rows(self.world, rows, counts)[0]


def _from_words(words: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    if like.dtype.size == 8:
        words = tf.reshape(words, [-1, like.shape[1], 2])
    return tf.bitcast(words, like.dtype)


def _bytes(texts: tf.Tensor) -> list[tf.Tensor]:
    parts = tf.numpy_function(_keys.join_texts, [texts], [tf.uint8, tf.int64], stateful=False)
    return [tf.ensure_shape(part, [None]) for part in parts]


def _texts(data: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    texts = tf.numpy_function(_keys.split_texts, [data, lengths], tf.string, stateful=False)
    return tf.ensure_shape(texts, [None])
