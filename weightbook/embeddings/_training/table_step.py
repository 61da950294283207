"""One training step of one table, in two halves. The optimizer clips the gradients in between."""

from collections.abc import Callable

import tensorflow as tf

from weightbook.embeddings._table import admission, eviction, exchange, usage
from weightbook.embeddings._table.store import Columns
from weightbook.embeddings._table.table import SLOT, WAITING, Table
from weightbook.embeddings._training import gradients
from weightbook.embeddings._training.row_updates import Slots

# `Table.recent_texts` is emptied when it holds more strings than this, to bound its memory. It is
# not emptied in every step, because other gradients may have been computed and not yet applied.
_MAX_RECENT_TEXTS = 2**18


def collect(table: Table, keys: tf.Tensor, grads: tf.Tensor) -> dict[str, tf.Tensor]:
    """Sums the gradients of each key over all workers, on the worker that owns the key.

    Returns:
        A batch with the columns "keys", which are distinct, "gradients" and, if the ids are
        strings, "texts".
    """
    keys, grads = gradients.fast_sum_by_key(keys, grads)
    texts = None
    if table.key_dtype == "string":
        recent = table.recent_texts
        texts = recent.find(keys)
        tf.cond(recent.size() > _MAX_RECENT_TEXTS, recent.clear, lambda: None)
    if table.partition.is_split:
        arrived, grads, texts = exchange.send_to_owners(
            table.partition, table.name, keys, grads, texts
        )
        keys, grads = gradients.fast_sum_by_key(arrived, grads)
        if texts is not None:  # Several workers may have sent a key. Keep its first string.
            positions = tf.unique(arrived).idx
            arrival_order = tf.range(tf.size(positions))
            firsts = tf.math.unsorted_segment_min(arrival_order, positions, tf.size(keys))
            texts = tf.gather(texts, firsts)
    return {"keys": keys, "gradients": grads} | ({} if texts is None else {"texts": texts})


def apply(
    table: Table,
    optimizer_id: int,
    batch: Columns,
    update: Callable[[tf.Tensor, tf.Tensor, Slots], tf.Tensor],
) -> None:
    """Admits new keys, updates the rows of the batch, and evicts keys if the table is too large.

    Args:
        table: The table to change.
        optimizer_id: What `Table.attach_optimizer` returned.
        batch: What `collect` returned.
        update: Takes the rows' values, their gradients and their slots. Returns the new values,
            and puts the new slots into the dict that it was given.
    """
    options, store = table.options, table.rows
    problem = f"Another optimizer has taken {table.name} over. Give a table one optimizer."
    check = tf.debugging.Assert(table.optimizer_id.read() == optimizer_id, [problem])
    with tf.control_dependencies([check]):
        batch = {name: tf.identity(values) for name, values in batch.items()}
        step = table.step.read() + 1
    table.step.assign(step)
    if WAITING in table.stores:
        batch = admission.admit(table, batch, step)

    def new_columns(positions: tf.Tensor) -> Columns:
        new = {name: tf.gather(batch[name], positions) for name in batch if name != "gradients"}
        return new | {"values": options.initial.rows(new["keys"], options.width, options.dtype)}

    rows = store.find_or_append(batch["keys"], new_columns)
    slots = {name: store.read(SLOT + name, rows) for name in table.slots}
    values = update(store.read("values", rows), batch["gradients"], slots)
    store.write(rows, {"values": values} | {SLOT + name: slot for name, slot in slots.items()})

    if options.max_size:
        usage.record(store, rows, step)
        eviction.evict(store, table.partition, options.max_size, eviction.RULES[options.eviction])
        if WAITING in table.stores:
            admission.limit_waiting_keys(table, options.max_size)
