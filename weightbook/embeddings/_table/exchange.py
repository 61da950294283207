"""Sends keys to the workers that own them, for a lookup or for a training step."""

from collections.abc import Callable

import tensorflow as tf

from weightbook import distribute
from weightbook._base import names
from weightbook.embeddings._table import strings
from weightbook.embeddings._table.partition import Partition


def read_from_owners(
    partition: Partition, table_name: str, keys: tf.Tensor, read: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """`read(keys)`, with each key read on the worker that owns it."""
    keys, positions = tf.unique(keys)
    route = _route(partition, partition.owner_of(keys), f"a lookup in {table_name}")
    return tf.gather(route.back(read(route.out(keys))), positions)


def send_to_owners(
    partition: Partition, table_name: str, keys: tf.Tensor, rows: tf.Tensor, texts: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
    """Sends each key to its owner, with its row and its string. Returns what this worker gets."""
    owners, integers = partition.owner_of(keys), [keys]
    if texts is not None:
        data, lengths = strings.join_tensor(texts)
        integers.append(lengths)
        route = _route(partition, tf.repeat(owners, lengths), f"the strings of {table_name}")
        data = route.real(route.out(tf.cast(data, tf.int32)))

    # Each collective is a round trip, so the integers and the rows travel as one int32 matrix.
    matrices = [tf.stack(integers, 1), rows]
    words = [_to_int32(matrix) for matrix in matrices]
    route = _route(partition, owners, f"a step of {table_name}")
    arrived = route.real(route.out(tf.concat(words, 1)))
    numbers, rows = map(_from_int32, tf.split(arrived, [w.shape[1] for w in words], 1), matrices)

    if texts is not None:
        texts = strings.split_tensor(tf.cast(data, tf.uint8), numbers[:, 1])
    return numbers[:, 0], rows, texts


def _route(partition: Partition, owners: tf.Tensor, label: str) -> "_Route":
    # The workers compare labels, and Keras may have numbered the layer's name differently on each.
    return _Route(partition.world, owners, names.unnumbered(label))


class _Route:
    """Takes each row to its owner and back, in a block of one length for each pair of workers."""

    def __init__(self, world: distribute.World, owners: tf.Tensor, label: str) -> None:
        chosen = tf.one_hot(owners, world.workers, dtype=tf.int64)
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


def _to_int32(matrix: tf.Tensor) -> tf.Tensor:
    """The same bytes as an int32 matrix, in which a 64-bit value takes two columns."""
    width = matrix.shape[1] * matrix.dtype.size // 4
    return tf.reshape(tf.bitcast(matrix, tf.int32), [-1, width])


def _from_int32(words: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    if like.dtype.size == 8:
        words = tf.reshape(words, [-1, like.shape[1], 2])
    return tf.bitcast(words, like.dtype)
