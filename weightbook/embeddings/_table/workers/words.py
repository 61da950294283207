"""Lays keys and rows out as the parts of a `PartExchange`."""

import tensorflow as tf

from weightbook.embeddings._table.partition import Partition


def by_owner(partition: Partition, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The order that sorts the keys by the workers that own them, and how many each owns."""
    owners = partition.owner_of(keys)
    places = tf.dynamic_partition(tf.range(tf.size(keys)), owners, partition.world.workers)
    return tf.concat(places, 0), tf.stack([tf.size(each) for each in places])


def to_words(values: tf.Tensor) -> tf.Tensor:
    """The bytes of a tensor of 32-bit or 64-bit values, as a vector of int32."""
    return tf.reshape(tf.bitcast(values, tf.int32), [-1])


def from_words(words: tf.Tensor, dtype: tf.DType, row_shape: tuple[int, ...] = ()) -> tf.Tensor:
    halves = [2] if dtype.size == 8 else []
    return tf.bitcast(tf.reshape(words, [-1, *row_shape, *halves]), dtype)


def words_in(dtype: tf.DType, width: int = 1) -> int:
    return width * dtype.size // tf.int32.size
