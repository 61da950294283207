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
    exchange = _plan(partition, partition.owner_of(keys), f"a lookup in {table_name}")
    return tf.gather(exchange.reply(read(exchange.send(keys))), positions)


def send_to_owners(
    partition: Partition, table_name: str, keys: tf.Tensor, rows: tf.Tensor, texts: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
    """Sends each key to its owner, with its row and its string. Returns what this worker gets."""
    owners, integers = partition.owner_of(keys), [keys]
    if texts is not None:
        data, lengths = strings.join_tensor(texts)
        integers.append(lengths)
        exchange = _plan(partition, tf.repeat(owners, lengths), f"the strings of {table_name}")
        data = exchange.without_padding(exchange.send(tf.cast(data, tf.int32)))

    # Each collective is a round trip, so the integers and the rows travel as one int32 matrix.
    matrices = [tf.stack(integers, 1), rows]
    words = [_to_int32(matrix) for matrix in matrices]
    exchange = _plan(partition, owners, f"a step of {table_name}")
    arrived = exchange.without_padding(exchange.send(tf.concat(words, 1)))
    numbers, rows = map(_from_int32, tf.split(arrived, [w.shape[1] for w in words], 1), matrices)

    if texts is not None:
        texts = strings.split_tensor(tf.cast(data, tf.uint8), numbers[:, 1])
    return numbers[:, 0], rows, texts


def _plan(partition: Partition, owners: tf.Tensor, label: str) -> distribute.RowExchange:
    # The workers compare labels, and Keras may have numbered the layer's name differently on each.
    return distribute.RowExchange.plan(partition.world, owners, names.unnumbered(label))


def _to_int32(matrix: tf.Tensor) -> tf.Tensor:
    """The same bytes as an int32 matrix, in which a 64-bit value takes two columns."""
    width = matrix.shape[1] * matrix.dtype.size // 4
    return tf.reshape(tf.bitcast(matrix, tf.int32), [-1, width])


def _from_int32(words: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    if like.dtype.size == 8:
        words = tf.reshape(words, [-1, like.shape[1], 2])
    return tf.bitcast(words, like.dtype)
