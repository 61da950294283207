"""An all-to-all that carries any number of messages at once, in a graph of fixed size."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives import collective_ops, rendezvous
from weightbook.distribute._collectives.rendezvous import Request
from weightbook.distribute._collectives.rows import ranges


class PartExchange:
    """Sends several parts to the other workers in one collective, and can bring answers back.

    A part is a vector of int32 words: those for worker 0, then those for worker 1, and so on.
    `words` is all the parts end to end, and `counts[p, w]` says how many words part p has for
    worker w. The number of parts need not be known while a graph is traced.

    The constructor costs one small collective, in which the workers agree on how much to pad.
    """

    def __init__(self, world: World, label: str, sizes: Any, counts: Sequence[tf.Tensor]) -> None:
        """All workers must make the same calls, eagerly or in a graph.

        Args:
            world: Two or more workers that count once each, as `World.of_workers` gives.
            label: Says what is exchanged. Leave out the numbers in names that Keras made up.
            sizes: A vector that describes the parts. If it or `label` differs between the workers,
                all of them raise an error that shows both.
            counts: Those of the words that this worker will `send`. If answers are to come back,
                also those of the words that it will get as a `reply`.
        """
        longest = tf.stack([tf.reduce_max(tf.reduce_sum(each, 0)) for each in counts])
        agreed = rendezvous.run(world, Request(label, [sizes], None, longest), lambda x: [x])
        self._world, self._workers, self._slots = world, agreed.workers, agreed.slots()
        self._lengths = tf.cast(tf.reduce_max(agreed.counts, 0), tf.int32)

    def send(self, words: tf.Tensor, counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the parts that arrive, each with worker 0's words first, and their counts."""
        return self._swap(words, counts, self._lengths[0])

    def reply(self, words: tf.Tensor, counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """`send`, for the answers."""
        return self._swap(words, counts, self._lengths[1])

    def _swap(self, words: tf.Tensor, counts: tf.Tensor, length: tf.Tensor) -> tuple[Any, Any]:
        # Each worker gets a block of the same size: its counts, its words, and then padding.
        parts, workers = tf.shape(counts)[0], self._world.workers
        padding = length - tf.reduce_sum(counts, 0, keepdims=True)
        pieces = [_flat(tf.transpose(counts)), words, tf.zeros([tf.reduce_sum(padding)], tf.int32)]
        lengths = tf.concat([tf.fill([1, workers], parts), counts, padding], 0)
        starts = tf.reshape(tf.cumsum(_flat(lengths), exclusive=True), [-1, workers])
        by_worker = (tf.gather(tf.transpose(x), self._workers) for x in (starts, lengths))
        blocks = tf.gather(tf.concat(pieces, 0), ranges(*map(_flat, by_worker)))

        blocks = collective_ops.all_to_all(self._world, tf.reshape(blocks, [workers, -1]))

        counts = tf.transpose(tf.gather(blocks[:, :parts], self._slots))
        first_words = tf.cast(self._slots, tf.int32) * (parts + length) + parts
        starts = first_words + tf.cumsum(counts, exclusive=True)
        return tf.gather(_flat(blocks), ranges(_flat(starts), _flat(counts))), counts


def _flat(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [-1])
