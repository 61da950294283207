"""Finds the rows of a dynamic table with the highest inner products, a block at a time."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.embeddings import _loops
from weightbook.embeddings._table import calls, frozen, retrieval
from weightbook.embeddings._table.table import Table


def top_k(table: Table, queries: tf.Tensor, k: Any) -> list[tf.Tensor]:
    """For each row of `queries`, the `k` highest scores, and their keys or strings."""
    shape = [None, None if tf.is_tensor(k) else k]
    outputs = [tf.TensorSpec(shape, x) for x in (queries.dtype, table.key_dtype or "int64")]
    inputs = [queries, tf.convert_to_tensor(k)]
    call = calls.Call(_everywhere, [table], inputs, outputs, frozen.FrozenRows.top_k)
    return [tf.ensure_shape(tf.stop_gradient(x), shape) for x in call.run(table.partition.workers)]


def _everywhere(tables: list[Table], queries: np.ndarray, k: Any) -> list[np.ndarray]:
    """Each worker searches its own rows for the queries of all, and then picks out its own."""
    (table,) = tables
    partition = table.partition
    counts, ks = partition.joined(np.array([[len(queries), k]])).T
    scores, ids = table.lock.read(
        functools.partial(_search, table, partition.joined(queries), ks.max())
    )
    if partition.is_split:
        own = slice(start := counts[: partition.world.worker].sum(), start + len(queries))
        shape = partition.world.workers, *scores.shape
        by_worker = (partition.joined(x.ravel()).reshape(shape) for x in (scores, ids))
        scores, ids = (np.concatenate(x[:, own], 1) for x in by_worker)
    order = np.argsort(-scores, 1)[:, :k]
    return [np.take_along_axis(x, order, 1) for x in (scores, ids)]


def _search(table: Table, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """This worker's best scores and their ids, in any order."""
    has_strings = table.key_dtype == "string"
    values, ids = table.rows["values"], table.rows["texts" if has_strings else "keys"]
    values = values[: len(ids)]  # They differ if the table is changing.
    best, rows = np.full((len(queries), k), -np.inf, queries.dtype), np.full((len(queries), k), -1)
    length = max(retrieval.BLOCK_SIZE // max(queries.shape), 1)
    for start in range(0, len(values), length):
        with np.errstate(all="ignore"):
            block = values[start : start + length].astype(queries.dtype, copy=False)
            _loops.scores.keep_best(best, rows, queries @ block.T, start)
    found = np.full(rows.shape, b"" if has_strings else -1, ids.dtype)
    found[rows >= 0] = ids[rows[rows >= 0]]
    return best, found
