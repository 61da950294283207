"""One training step of all tables, in two halves. The optimizer clips the gradients in between."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.embeddings._table import admission, eviction, expiry, rounding, usage
from weightbook.embeddings._table.resources import HashTable
from weightbook.embeddings._table.store import Columns
from weightbook.embeddings._table.table import SLOT, WAITING, Table
from weightbook.embeddings._table.tracing import traced_once
from weightbook.embeddings._table.workers.gradients import Batch, send_to_owners
from weightbook.embeddings._training import gradients, table_variable
from weightbook.embeddings._training.row_updates import RowUpdate

# `Table.recent_texts` is emptied when it holds more strings than this, to bound its memory. It is
# not emptied in every step, because other gradients may have been computed and not yet applied.
_MAX_RECENT_TEXTS = 2**18


def collect(tables: Sequence[Table], grads: Sequence[Sequence[tf.IndexedSlices]]) -> list[Batch]:
    """Sums the gradients of each key over all replicas, on the worker that owns the key.

    `grads` has, for each table, the gradient of its variable on each of this worker's replicas.
    """
    batches = []
    for table, of_replicas in zip(tables, grads, strict=True):
        indices = tf.concat([tf.cast(each.indices, tf.int64) for each in of_replicas], 0)
        values = tf.concat([each.values for each in of_replicas], 0)
        indices.set_shape([None])
        values.set_shape([None, table.options.width])
        texts = table.recent_texts if table.key_dtype == "string" else None
        batches.append(_sum_on_worker(indices, values, table.limits.get("padding_key"), texts))
    if tables[0].partition.is_split:
        return [_sum_arrivals(batch) for batch in send_to_owners(tables, batches)]
    return batches


def apply(
    tables: Sequence[Table], ids: Sequence[int], batches: Sequence[Batch], update: RowUpdate
) -> None:
    """Admits new keys, updates the rows of the batches, and then drops old and rare keys.

    Args:
        tables: The tables to change.
        ids: What each one's `attach_optimizer` returned.
        batches: What `collect` returned.
        update: The optimizer's formula.
    """
    for table, optimizer_id, batch in zip(tables, ids, batches, strict=True):
        problem = f"Another optimizer has taken {table.name} over. Give a table one optimizer."
        _apply(table, np.int64(optimizer_id), tf.constant(problem), batch, update)
    eviction.evict(tables)


@traced_once
def _sum_on_worker(
    indices: tf.Tensor, values: tf.Tensor, padding_key: Any, recent_texts: HashTable | None
) -> Batch:
    indices, values = gradients.fast_sum_by_key(indices, values)
    keys, values = table_variable.real_rows(indices, values, padding_key)
    if recent_texts is None:
        return {"keys": keys, "gradients": values}
    texts = recent_texts.find(keys)
    tf.cond(recent_texts.size() > _MAX_RECENT_TEXTS, recent_texts.clear, lambda: None)
    return {"keys": keys, "gradients": values, "texts": texts}


@traced_once
def _sum_arrivals(arrived: Batch) -> Batch:
    keys, values = gradients.fast_sum_by_key(arrived["keys"], arrived["gradients"])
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
    check = tf.debugging.Assert(table.optimizer_id.read() == optimizer_id, [problem])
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
