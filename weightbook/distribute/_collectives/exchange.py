"""An eager all-to-all that carries any number of arrays at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives import collective_ops, rendezvous
from weightbook.distribute._collectives.rendezvous import Request

# `messages[m][w]` is the array that message m has for worker w, or has from it.
Messages = Sequence[Sequence[np.ndarray]]

# Each array starts on a word of this many bytes, so that it can be viewed as any type.
_WORD = 8


class Exchange:
    """Sends messages to the other workers in one collective, and can bring answers back.

    The constructor costs one small collective, in which the workers agree on how much to pad.
    """

    def __init__(
        self, world: World, label: str, sizes: Any, messages: Messages, reply_bytes: Any = None
    ) -> None:
        """All workers must make the same calls.

        Args:
            world: Two or more workers that count once each, as `World.of_workers` gives.
            label: Says what is exchanged. Leave out the numbers in names that Keras made up.
            sizes: A vector that describes the messages. If it or `label` differs between the
                workers, all of them raise an error that shows both.
            messages: Contiguous arrays.
            reply_bytes: The size of each array that this worker will get as a `reply`.
        """
        self._world, self._messages = world, messages
        sent = _bytes_in(messages)
        longest = [
            np.delete(_words(each).sum(0), world.worker).max()
            for each in (sent, sent if reply_bytes is None else reply_bytes)
        ]
        request = Request(label, [sizes, [len(messages)]], None, longest)
        agreed = rendezvous.run(world, request, lambda x: [x])
        self._workers, self._lengths = agreed.workers.numpy(), agreed.counts.numpy().max(0)

    def send(self) -> list[list[np.ndarray]]:
        """Returns the messages that arrive, as vectors of bytes."""
        return self._swap(self._messages, self._lengths[0])

    def reply(self, answers: Messages) -> list[list[np.ndarray]]:
        """`send`, for the answers."""
        return self._swap(answers, self._lengths[1])

    def _swap(self, messages: Messages, length: int) -> list[list[np.ndarray]]:
        # Each other worker gets a block of the same size: the arrays' sizes, and then the arrays.
        data = [[x.reshape(-1).view(np.uint8) for x in each] for each in messages]
        count, sizes = len(messages), _bytes_in(messages)
        blocks = np.zeros((self._world.workers, count + length), np.int64)
        others = [(i, w) for i, w in enumerate(self._workers) if w != self._world.worker]
        for slot, worker in others:
            blocks[slot, :count] = sizes[:, worker]
            for each, place in zip(data, _places(blocks[slot], count), strict=True):
                place[:] = each[worker]
        with tf.device(self._world.host):
            blocks = collective_ops.all_to_all(self._world, tf.constant(blocks)).numpy()
        for slot, worker in others:
            for each, place in zip(data, _places(blocks[slot], count), strict=True):
                each[worker] = place
        return data


def _bytes_in(messages: Messages) -> np.ndarray:
    return np.array([[array.nbytes for array in each] for each in messages])


def _words(sizes: np.ndarray) -> np.ndarray:
    return -(-sizes // _WORD)


def _places(block: np.ndarray, count: int) -> list[np.ndarray]:
    """The bytes of each array in a block."""
    data, sizes = block[count:].view(np.uint8), block[:count]
    starts = _WORD * (np.cumsum(_words(sizes)) - _words(sizes))
    return [data[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]
