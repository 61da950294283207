"""Reads dynamic tables by key. In a graph, all lookups share one call.

A model calls its tables one after another, and no call knows of those to come. But a graph runs
only once it is whole. So each lookup gives a placeholder, and the call is added when the trace
ends. A lookup whose keys depend on the rows of an earlier one starts the next call.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._compat import tf_functions
from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives.exchange import Exchange
from weightbook.embeddings import _loops
from weightbook.embeddings._table import calls, columns, frozen, names, threads
from weightbook.embeddings._table.dependents import Dependents
from weightbook.embeddings._table.host import HOST
from weightbook.embeddings._table.table import Table


def rows_of(table: Table, keys: tf.Tensor) -> tf.Tensor:
    """The row of each key, or its initial row if it has none. The table does not change."""
    workers = table.partition.workers
    if tf.executing_eagerly() or tf_functions.is_saving():
        return _call([table], [keys]).run(workers)[0]
    graph = tf.compat.v1.get_default_graph()
    with tf.device(HOST):
        keys = tf.identity(keys)  # They may be from outside this graph.
        shared = getattr(graph, "weightbook_lookups", None)
        if not (shared and shared.can_take(workers, keys)):
            shared = graph.weightbook_lookups = _SharedCall(graph, workers)
        return shared.add(table, keys)


def size_of(table: Table) -> tf.Tensor:
    """`Table.size` as a tensor."""
    call = calls.Call(_count, [table], [], [tf.TensorSpec([], tf.int64)], frozen.FrozenRows.count)
    return call.run(table.partition.workers)[0]


def _count(tables: list[Table]) -> list[Any]:
    return [np.int64(tables[0].size())]


class _SharedCall:
    """A call to which lookups are added after it has taken its turn."""

    def __init__(self, graph: tf.Graph, workers: World) -> None:
        self._graph, self._workers, self._dependents = graph, workers, Dependents(graph)
        self._lookups: list[tuple[Table, tf.Tensor, tf.Tensor]] | None = []
        with self._dependents.own_ops(), calls.turn(workers, is_reading=True) as self._turn:
            tf_functions.when_trace_ends(self._finish)

    def can_take(self, workers: World, keys: tf.Tensor) -> bool:
        is_open = self._lookups is not None and workers == self._workers
        return is_open and not self._dependents.include(keys, frozen.shelf().handle)

    def add(self, table: Table, keys: tf.Tensor) -> tf.Tensor:
        assert self._lookups is not None
        options = table.options
        with self._dependents.own_ops():
            rows = tf.zeros([keys.shape[0] or 0, options.width], options.dtype)
            rows = tf.compat.v1.placeholder_with_default(rows, [keys.shape[0], options.width])
        self._lookups.append((table, keys, rows))
        return rows

    def _finish(self) -> None:
        lookups, self._lookups = self._lookups, None
        if lookups:
            tables, keys, placeholders = map(list, zip(*lookups, strict=True))
            with self._graph.as_default(), tf.device(self._turn.done.device):
                results = _call(tables, keys).add_to_graph(self._turn)
            for placeholder, rows in zip(placeholders, results, strict=True):
                tf_functions.replace_input(placeholder.op, rows)


def _call(tables: list[Table], keys: list[tf.Tensor]) -> calls.Call:
    outputs = [tf.TensorSpec([None, t.options.width], t.options.dtype) for t in tables]
    function = _from_owners if tables[0].partition.is_split else _locally
    return calls.Call(function, tables, keys, outputs, frozen.FrozenRows.look_up)


def _locally(tables: list[Table], *keys: np.ndarray) -> list[np.ndarray]:
    before = [table.lock.version() for table in tables]
    results = _unlocked(tables, keys)
    for i, table in enumerate(tables):
        if before[i] is None or table.lock.version() != before[i]:
            (results[i],) = table.lock.read(functools.partial(_unlocked, [table], [keys[i]]))
    return results


def _unlocked(tables: list[Table], keys: Sequence[np.ndarray]) -> list[np.ndarray]:
    jobs = [t.rows.lookup_job(own, t.initial) for t, own in zip(tables, keys, strict=True)]
    threads.run(_loops.rows.look_up, [part for job in jobs for part in threads.split(job)])
    return [job[0] for job in jobs]


def _from_owners(tables: list[Table], *keys: np.ndarray) -> list[np.ndarray]:
    """Asks each worker once, for the distinct keys of all tables that it owns."""
    partition, questions, positions = tables[0].partition, [], []
    for table, own in zip(tables, keys, strict=True):
        firsts, numbers = _loops.index.unique(own)
        order, parts = table.partition.by_owner(distinct := own[firsts])
        questions.append([distinct[order[part]] for part in parts])
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        positions.append(places[numbers])
    row_bytes = [t.options.width * np.dtype(t.options.dtype).itemsize for t in tables]
    reply_bytes = np.array([[*map(len, each)] for each in questions]) * np.c_[row_bytes]
    label, sizes = f"a lookup in {tables[0].given_name}", names.description(tables)
    exchange = Exchange(partition.world, label, sizes, questions, reply_bytes)
    workers, asked = partition.world.workers, itertools.chain.from_iterable(exchange.send())
    found = _locally(
        [t for t in tables for _ in range(workers)], *(x.view(np.int64) for x in asked)
    )
    answers = [found[start : start + workers] for start in range(0, len(found), workers)]
    results = []
    for table, replies, places in zip(tables, exchange.reply(answers), positions, strict=True):
        dtype, width = table.options.dtype, table.options.width
        rows = np.concatenate(replies).view(dtype).reshape(-1, width)
        results.append(rows.take(places, 0, columns.empty((len(places), width), dtype), "clip"))
    return results
