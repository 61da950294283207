"""Sends keys to the workers that own them, and gathers what the workers hold."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook import distribute
from weightbook.distribute import World
from weightbook.embeddings._table import hashing as _keys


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
        return tf.ensure_shape(distribute.reduce_across_workers(self.world, value, op), value.shape)

    def gather(self, rows: Any) -> tf.Tensor:
        """All workers' rows, in the order of the workers."""
        rows = tf.convert_to_tensor(rows)
        if not self.is_split:
            return rows
        if rows.dtype == tf.string:
            return _texts(*map(self.gather, _bytes(rows)))
        return distribute.gather_rows(self.world, rows)[0]

    def gather_text(self, text: str) -> list[str]:
        return [each.decode() for each in self.gather([text]).numpy()]

    def send(
        self, keys: tf.Tensor, rows: tf.Tensor, texts: tf.Tensor | None, table: str
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        """The keys that any worker has for this one, each with its row and its string."""
        owners, numbers = self.owner_of(keys), [keys]
        if texts is not None:
            data, lengths = _bytes(texts)
            numbers.append(lengths)
            route = _Route(self.world, tf.repeat(owners, lengths), f"the strings of {table}")
            data = route.real(route.out(tf.cast(data, tf.int32)))
        # Keys and rows travel as one matrix of words, since each collective is a round trip.
        parts = [tf.stack(numbers, 1), rows]
        widths = [part.shape[1] * part.dtype.size // 4 for part in parts]
        words = [
            tf.reshape(tf.bitcast(part, tf.int32), [-1, width])
            for part, width in zip(parts, widths, strict=True)
        ]
        route = _Route(self.world, owners, f"a step of {table}")
        arrived = tf.split(route.real(route.out(tf.concat(words, 1))), widths, 1)
        own, rows = map(_from_words, arrived, parts)
        return (
            own[:, 0],
            rows,
            None if texts is None else _texts(tf.cast(data, tf.uint8), own[:, 1]),
        )

    def fetch(
        self, keys: tf.Tensor, read: Callable[[tf.Tensor], tf.Tensor], table: str
    ) -> tf.Tensor:
        """`read(keys)`, with each key read by its owner."""
        keys, places = tf.unique(keys)
        route = _Route(self.world, self.owner_of(keys), f"a lookup in {table}")
        return tf.gather(route.back(read(route.out(keys))), places)


class _Route:
    """Takes each row to its owner and back, in a block of one length for each pair of workers."""

    def __init__(self, world: World, owners: tf.Tensor, label: str) -> None:
        chosen = tf.one_hot(owners, world.workers, dtype=tf.int64)
        label = re.sub(r"_\d+$", "", label)  # Workers may number a made-up name differently.
        part = distribute.Part(label, [], None, tf.reduce_sum(chosen, 0))
        meeting = distribute.meet(world, part, lambda meeting: [meeting])
        self._world, self._length = world, tf.maximum(tf.reduce_max(meeting.counts), 1)
        self._arriving = tf.gather(meeting.counts[:, world.worker], meeting.workers)
        starts = tf.math.invert_permutation(meeting.workers) * self._length
        self._places = tf.reduce_sum(chosen * (starts + tf.cumsum(chosen, exclusive=True)), 1)

    def out(self, rows: tf.Tensor) -> tf.Tensor:
        """The rows for this worker, padded with zeros."""
        shape = tf.stack([self._world.workers * self._length, *rows.shape[1:]])
        return self._swap(tf.scatter_nd(self._places[:, None], rows, shape))

    def real(self, rows: tf.Tensor) -> tf.Tensor:
        """What `out` gave, without the padding."""
        is_real = tf.range(self._length) < self._arriving[:, None]
        return tf.gather(rows, tf.where(tf.reshape(is_real, [-1]))[:, 0])

    def back(self, answers: tf.Tensor) -> tf.Tensor:
        """From an answer to each row that `out` gave, the answers to this worker's rows."""
        return tf.gather(self._swap(answers), self._places)

    def _swap(self, rows: tf.Tensor) -> tf.Tensor:
        blocks = tf.reshape(rows, [self._world.workers, -1, *rows.shape[1:]])
        return tf.reshape(distribute.all_to_all(self._world, blocks), [-1, *rows.shape[1:]])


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
