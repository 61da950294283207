"""Reads a dynamic table: its rows for some keys, its size, and its best keys for some queries."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.embeddings._table import retrieval
from weightbook.embeddings._table.initial_rows import InitialRows
from weightbook.embeddings._table.lock import Lock
from weightbook.embeddings._table.resources import HOST, Column, HashTable
from weightbook.embeddings._table.table import Table
from weightbook.embeddings._table.tracing import traced_once
from weightbook.embeddings._table.workers import fused_lookups


def rows_of(table: Table, keys: tf.Tensor) -> tf.Tensor:
    """The row of each key, or its initial row if it has none. The table does not change."""

    def locally(keys: tf.Tensor) -> tf.Tensor:
        values = table.rows.columns["values"]
        return _rows_of(table.rows.index, values, table.lock, table.initial, keys)

    return _read(
        table, lambda: locally(keys), lambda: fused_lookups.read_from_owners(table, keys, locally)
    )


def size_of(table: Table) -> tf.Tensor:
    """`Table.size` as a tensor, for a graph."""
    return _read(table, table.rows.size, lambda: table.partition.all_reduce(table.rows.size()))


def top_k(table: Table, queries: tf.Tensor, k: int) -> tuple[tf.Tensor, tf.Tensor]:
    """For each row of `queries`, the `k` highest inner products, and their keys or strings."""
    columns, partition = table.rows.columns, table.partition
    ids = columns.get("texts", columns["keys"])

    def locally(queries: tf.Tensor) -> Any:
        return _top_k(table.rows.index, columns["values"], ids, table.lock, queries, k)

    def everywhere() -> Any:
        # Each worker searches its own rows for the queries of all, and then picks out its own.
        count = tf.shape(queries)[:1]
        start = tf.reduce_sum(partition.all_gather(count)[: partition.world.worker])

        def own_candidates(found: tf.Tensor) -> tf.Tensor:
            gathered = partition.all_gather(tf.reshape(found, [-1]))
            own = tf.reshape(gathered, [partition.world.workers, -1, k])[
                :, start : start + count[0]
            ]
            return tf.reshape(tf.transpose(own, [1, 0, 2]), [-1, partition.world.workers * k])

        scores, found = map(own_candidates, locally(partition.all_gather(queries)))
        return retrieval.best_of(scores, found, k)

    return _read(table, lambda: locally(queries), everywhere)


def _read(table: Table, locally: Callable[[], Any], everywhere: Callable[[], Any]) -> Any:
    with tf.device(HOST):
        if not table.partition.is_split:
            return locally()
        if tf.executing_eagerly() or table.partition.world.in_replica:
            return everywhere()
        # This trace may be for an export, whose graph must hold no collective. Whether it was is
        # known only when the graph runs.
        problem = (
            f"{table.name} is spread over the workers. Read it eagerly or inside strategy.run, and "
            "not in a tf.function outside it."
        )
        check = tf.debugging.Assert(table.holds_all_shards.read() > 0, [problem])
        with tf.control_dependencies([check]):
            return locally()


# These two take only what an exported model holds, and not the whole table.


@traced_once
def _rows_of(
    index: HashTable, values: Column, lock: Lock, initial: InitialRows, keys: tf.Tensor
) -> tf.Tensor:
    def read() -> list[tf.Tensor]:
        rows = index.find(keys)
        return [values.read(tf.maximum(rows, 0)), rows < 0]  # A column always has a row 0.

    found, is_missing = lock.read(read)
    return initial.fill_missing(tf.cast(found, initial.dtype), keys, is_missing)


@traced_once
def _top_k(
    index: HashTable, values: Column, ids: Column, lock: Lock, queries: tf.Tensor, k: int
) -> Any:
    def search() -> list[tf.Tensor]:
        size = tf.cast(index.size(), tf.int32)
        scores, rows = retrieval.search(queries, k, size, lambda x: (values.read(x), np.True_))
        return [scores, retrieval.or_no_key(ids.read(tf.maximum(rows, 0)), rows)]

    return tuple(lock.read(search))
