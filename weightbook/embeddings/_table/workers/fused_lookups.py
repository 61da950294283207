"""Looks keys up on the workers that own them. In a graph, all lookups share one round trip.

A model calls its tables one after another, and no call knows of those to come. But a graph runs
only once it is whole. So the first lookup builds the round trip, for any number of requests, and
each later one connects its own keys and answers to that. A lookup whose keys depend on the rows of
an earlier one cannot travel with it, and starts the next round trip.
"""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook import distribute
from weightbook._compat import tf_functions
from weightbook.embeddings._table import names
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.table import Table
from weightbook.embeddings._table.tracing import traced_once
from weightbook.embeddings._table.workers import words
from weightbook.embeddings._table.workers.dependents import Dependents

# Gives the rows of keys that this worker owns.
Read = Callable[[tf.Tensor], tf.Tensor]

_KEY_WORDS = words.words_in(tf.int64)


def read_from_owners(table: Table, keys: tf.Tensor, read: Read) -> tf.Tensor:
    """`read(keys)`, with each key read on the worker that owns it."""
    sent, counts, positions = _request(table.partition, keys)
    if tf.executing_eagerly():
        trip = _RoundTrip(table, sent, counts, _description(table))
        trip.reply(words.to_words(read(trip.keys(0))))
        return trip.rows(0, table, positions)
    graph = tf.compat.v1.get_default_graph()
    shared = getattr(graph, "weightbook_lookups", None)
    if shared is None or shared.dependents.include(sent, table.rows.index.handle):
        shared = graph.weightbook_lookups = _SharedRoundTrip(graph, table)
    return shared.add(table, sent, counts, positions, read)


class _RoundTrip:
    """Sends the keys of some requests to their owners, and then brings the rows back."""

    def __init__(self, first: Table, sent: Any, counts: Any, descriptions: Any) -> None:
        """`counts` and `descriptions` have a row for each request."""
        self._row_words = tf.cast(descriptions[:, :1], tf.int32)
        self._exchange = distribute.PartExchange(
            first.partition.world,
            f"a lookup in {names.as_given(first.name)}",
            tf.reshape(tf.transpose(descriptions), [-1]),
            [counts * _KEY_WORDS, counts * self._row_words],
        )
        self._asked, asked_counts = self._exchange.send(sent, counts * _KEY_WORDS)
        self._asked_counts, self._asked_ends = asked_counts // _KEY_WORDS, _ends(asked_counts)

    def keys(self, request: int) -> tf.Tensor:
        """The keys that this worker is asked for."""
        return _keys(self._asked, self._asked_ends, np.int32(request))

    def reply(self, answers: tf.Tensor) -> None:
        """Takes the words of the rows for all requests."""
        self._replied, counts = self._exchange.reply(answers, self._asked_counts * self._row_words)
        self._replied_ends = _ends(counts)

    def rows(self, request: int, table: Table, positions: tf.Tensor) -> tf.Tensor:
        """The rows that this worker has asked for."""
        layout = table.options.dtype, table.options.width
        return _rows(self._replied, self._replied_ends, np.int32(request), positions, *layout)


class _SharedRoundTrip:
    """A round trip in a graph, to which requests are added after it has been built."""

    def __init__(self, graph: tf.Graph, first: Table) -> None:
        self.dependents = Dependents(graph)
        with self.dependents.own_ops():
            self._sent, self._answers = _Joined(tf.int32), _Joined(tf.int32)
            self._counts = _Joined(tf.int32, first.partition.world.workers)
            self._descriptions = _Joined(tf.int64, 2)
            inputs = self._sent, self._counts, self._descriptions
            self._trip = _RoundTrip(first, *(each.tensor for each in inputs))
            self._trip.reply(self._answers.tensor)

    def add(self, table: Table, sent: Any, counts: Any, positions: Any, read: Read) -> tf.Tensor:
        request = len(self._sent.pieces)
        with self.dependents.own_ops():
            self._sent.append(sent)
            self._counts.append(counts)
            self._descriptions.append(_description(table))
            self._answers.append(words.to_words(read(self._trip.keys(request))))
            return self._trip.rows(request, table, positions)


class _Joined:
    """A tensor of all the pieces that are appended, even for the ops that already use it."""

    def __init__(self, dtype: tf.DType, *row_shape: int) -> None:
        self.pieces: list[tf.Tensor] = []
        empty = tf.zeros([0, *row_shape], dtype)
        self.tensor = tf.compat.v1.placeholder_with_default(empty, [None, *row_shape])

    def append(self, piece: tf.Tensor) -> None:
        self.pieces.append(piece)
        joined = tf.compat.v1.placeholder_with_default(tf.concat(self.pieces, 0), self.tensor.shape)
        tf_functions.replace_input(self.tensor.op, joined)


def _description(table: Table) -> tf.Tensor:
    """The words in a row, and a hash of the name. The workers check that theirs are the same."""
    row_words = words.words_in(tf.as_dtype(table.options.dtype), table.options.width)
    return tf.constant([[row_words, zlib.crc32(names.as_given(table.name).encode())]], tf.int64)


def _ends(counts: tf.Tensor) -> tf.Tensor:
    """Part i lies between the entries i and i + 1."""
    return tf.cumsum(tf.pad(tf.reduce_sum(counts, 1), [[1, 0]]))


@traced_once
def _request(partition: Partition, keys: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """The words of the distinct keys, how many each worker owns, and each key's place in them."""
    keys, positions = tf.unique(keys)
    order, counts = words.by_owner(partition, keys)
    positions = tf.gather(tf.math.invert_permutation(order), positions)
    return words.to_words(tf.gather(keys, order)), counts[None], positions


@traced_once
def _keys(asked: tf.Tensor, ends: tf.Tensor, request: Any) -> tf.Tensor:
    return words.from_words(asked[ends[request] : ends[request + 1]], tf.int64)


@traced_once
def _rows(
    replied: tf.Tensor, ends: tf.Tensor, request: Any, positions: tf.Tensor, dtype: str, width: int
) -> tf.Tensor:
    own = replied[ends[request] : ends[request + 1]]
    return tf.gather(words.from_words(own, tf.as_dtype(dtype), (width,)), positions)
