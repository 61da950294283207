"""One training step of all tables, in two halves. The optimizer clips the gradients in between."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.embeddings._table import admission, eviction, expiry, usage
from weightbook.embeddings._table.resources import HashTable
from weightbook.embeddings._table.store import Columns
from weightbook.embeddings._table.table import SLOT, WAITING, Table
from weightbook.embeddings._table.tracing import traced_once
from weightbook.embeddings._table.workers.gradients import Batch, send_to_owners
from weightbook.embeddings._training import gradients, rounding, table_variable
from weightbook.embeddings._training.row_updates import RowUpdate

# `Table.recent_texts` is emptied when it holds more strings than this, to bound its memory. It is
# not emptied in every step, because other gradients may have been computed and not yet applied.
_MAX_RECENT_TEXTS = 2**18
# A large sum is quicker in XLA. With more tables than this, that does not repay a branch for each.
_FEW_TABLES = 3


def collect(tables: Sequence[Table], grads: Sequence[Sequence[tf.IndexedSlices]]) -> list[Batch]:
    """Sums the gradients of each key over all replicas, on the worker that owns the key.

    `grads` has, for each table, the gradient of its variable on each of this worker's replicas.
    """
    add_up = gradients.fast_sum_by_key if len(tables) <= _FEW_TABLES else gradients.sum_by_key
    pairs, batches = iter(table_variable.rows_by_key([g for own in grads for g in own])), []
    for table, own in zip(tables, grads, strict=True):
        keys, values = zip(*itertools.islice(pairs, len(own)), strict=True)
        keys, values = add_up(*(x[0] if len(x) == 1 else tf.concat(x, 0) for x in (keys, values)))
        batch = {"keys": keys, "gradients": values}
        if "padding_key" in table.limits:
            batch = _without(batch, table.limits["padding_key"])
        if table.key_dtype == "string":
            batch["texts"] = _take_texts(table.recent_texts, batch["keys"])
        batches.append(batch)
    if tables[0].partition.is_split:
        return [_sum_arrivals(batch, add_up) for batch in send_to_owners(tables, batches)]
    return batches


def apply(
    tables: Sequence[Table],
    ids: Sequence[int],
    batches: Sequence[Batch],
    updates: Mapping[str, RowUpdate],
) -> None:
    """Admits new keys, updates the rows of the batches, and then drops old and rare keys.

    Args:
        tables: The tables to change.
        ids: What each one's `attach_optimizer` returned.
        batches: What `collect` returned.
        updates: The optimizer's formula for each type of table.
    """
    for table, optimizer_id, batch in zip(tables, ids, batches, strict=True):
        problem = f"Another optimizer has taken {table.name} over. Give a table one optimizer."
        _apply(
            table, np.int64(optimizer_id), tf.constant(problem), batch, updates[table.options.dtype]
        )
    eviction.evict(tables)


@traced_once
def _without(batch: Batch, key: Any) -> Batch:
    kept = tf.where(batch["keys"] != key)[:, 0]
    return {name: tf.gather(values, kept) for name, values in batch.items()}


@traced_once
def _take_texts(recent: HashTable, keys: tf.Tensor) -> tf.Tensor:
    texts = recent.find(keys)
    tf.cond(recent.size() > _MAX_RECENT_TEXTS, recent.clear, lambda: None)
    return texts


@traced_once
def _sum_arrivals(arrived: Batch, add_up: Callable[..., Any]) -> Batch:
    keys, values = add_up(arrived["keys"], arrived["gradients"])
    batch = {"keys": keys, "gradients": values}
    if "texts" in arrived:  # Keep the first string of each key.
        positions = tf.unique(arrived["keys"]).idx
        order = tf.range(tf.size(positions))
        firsts = tf.math.unsorted_segment_min(order, positions, tf.size(keys))
        batch["texts"] = tf.gather(arrived["texts"], firsts)
    return batch


@traced_once
def _apply(
    table: Table, optimizer_id: Any, problem: Any, batch: Columns, update: RowUpdate
) -> None:
    check = tf.raw_ops.Assert(condition=table.optimizer_id.read() == optimizer_id, data=[problem])
    with tf.control_dependencies([check]), table.lock.writing():
        step, store = table.step.read() + 1, table.rows
        table.step.assign(step)
        if WAITING in table.stores:
            batch = admission.admit(table, batch, step)
        keys, grads, stored_dtype = batch["keys"], batch["gradients"], store.columns["values"].dtype

        def new_columns(positions: tf.Tensor) -> Columns:
            new = {name: tf.gather(batch[name], positions) for name in batch if name != "gradients"}
            return new | {"values": tf.cast(table.initial.rows(new["keys"]), stored_dtype)}

        rows = store.find_or_append(keys, new_columns)
        slots = {name: store.read(SLOT + name, rows) for name in table.slots}
        values = update.apply(tf.cast(store.read("values", rows), grads.dtype), grads, slots)
        store.write(rows, {"values": rounding.round_rows(values, stored_dtype, keys, step)})
        store.write(rows, {SLOT + name: slot for name, slot in slots.items()})
        table.changes.add(keys)
        if "usage" in store.columns:
            usage.record(store, rows, step)
        if "max_age" in table.limits:
            expiry.expire(table, step)
