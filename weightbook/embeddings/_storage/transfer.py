"""Moves rows out of a table and into it, one chunk at a time. Every file format builds on this.

Except for the headers, call these functions inside `eagerly_on_host`.
"""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from weightbook.embeddings._storage.schema import Chunk, Header, StoredTable
from weightbook.embeddings._table import hashing, usage
from weightbook.embeddings._table.resources import eagerly_on_host
from weightbook.embeddings._table.table import SLOT, Table


def header_of(table: Table, with_slots: bool = True) -> Header:
    with eagerly_on_host():
        step = int(table.step.read())
    return Header(
        name=table.name,
        width=table.options.width,
        dtype=table.options.dtype,
        key_dtype=table.key_dtype,
        step=step,
        has_usage=bool(table.options.max_size),
        optimizer=table.optimizer_name if with_slots else None,
        slots=table.slots if with_slots else {},
    )


def rows_only_header(table: Table) -> Header:
    """A header for the keys and their values, without the slots and counters that training uses."""
    return dataclasses.replace(header_of(table, with_slots=False), has_usage=False)


def own_chunks(
    table: Table, header: Header, part: str, shard: int | None = None
) -> Iterator[Chunk]:
    """The columns that `header` lists, as tensors, for this worker's keys or one shard's.

    The tensors may share memory with the table. Drop them before it changes, or it is copied.
    """
    store, chunk_size = table.stores[part], header.chunk_size
    views = {name: store.columns[name].view() for name in header.columns(part)}
    if shard is None or len(table.partition.own_shards) == 1:
        size = int(store.size())
        for start in range(0, size, chunk_size):
            end = min(start + chunk_size, size)
            yield part, {name: view[start:end] for name, view in views.items()}
        return
    rows = tf.where(hashing.shard_of(store.keys(), table.partition.shards) == shard)[:, 0]
    for start in range(0, len(rows), chunk_size):
        chunk_rows = rows[start : start + chunk_size]
        yield part, {name: tf.gather(view, chunk_rows) for name, view in views.items()}


def all_chunks(table: Table, header: Header, part: str) -> Iterator[dict[str, np.ndarray]]:
    """The columns that `header` lists, as arrays, for the keys of all workers.

    Each chunk is a collective, so every worker must read to the end.
    """
    partition, store = table.partition, table.stores[part]
    count = -(-int(partition.all_reduce(store.size(), "Max")) // header.chunk_size)
    # A worker that runs out of rows before the others goes on with empty chunks.
    empty = {name: store.columns[name].default_rows(0) for name in header.columns(part)}
    chunks = itertools.chain(own_chunks(table, header, part), itertools.repeat((part, empty)))
    for _, columns in itertools.islice(chunks, count):
        yield {name: partition.all_gather(values).numpy() for name, values in columns.items()}


def put(table: Table, part: str, columns: dict[str, np.ndarray], add_keys: bool = True) -> None:
    """Writes the given columns, for those of the "keys" that this worker owns.

    If a key repeats, its last entry counts. Columns that the table lacks are ignored, and so are
    keys that it lacks, unless `add_keys` is true.
    """
    store = table.stores[part]
    columns = table.partition.select_own({n: x for n, x in columns.items() if n in store.columns})
    keys, positions = tf.unique(columns["keys"])
    if len(keys) < len(positions):
        last = tf.math.unsorted_segment_max(tf.range(len(positions)), positions, len(keys)).numpy()
        columns = {name: values[last] for name, values in columns.items()}

    def select(mask: np.ndarray) -> dict[str, tf.Tensor]:
        chosen = slice(None) if mask.all() else mask  # A slice does not copy.
        return {n: tf.constant(x[chosen], store.columns[n].dtype) for n, x in columns.items()}

    rows = store.find(keys).numpy()
    is_new = rows < 0
    if not is_new.all():
        store.write(tf.constant(rows[~is_new]), select(~is_new))
    if add_keys and is_new.any():
        new = select(is_new)
        # Keys that come without counters count as seen just now, so they are not the oldest.
        counters = usage.entries(tf.zeros_like(new["keys"]), table.step.read())
        store.append(new["keys"], {"usage": counters} | new)


def check_and_count(table: Table, stored: StoredTable) -> dict[str, int]:
    """Reads `stored` to its end, and raises if it is damaged or does not fit the table.

    Returns:
        How many of its keys this worker owns, for each part.
    """
    _check_header(table, stored)
    counts = dict.fromkeys(table.stores, 0)
    for part, columns in stored.chunks():
        if part in counts:
            counts[part] += table.partition.count_own(columns["keys"])
    return counts


def replace(table: Table, stored: StoredTable, counts: dict[str, int] | None = None) -> None:
    """Replaces everything that the table holds, once `stored` is known to be whole.

    A caller that has already run `check_and_count` passes its result as `counts`.
    """
    header, counts = stored.header, counts or check_and_count(table, stored)
    for part, store in table.stores.items():
        store.clear(capacity=counts[part])
    with_slots = True
    # Once an optimizer is attached its columns must stay, because its traced steps refer to them.
    if not table.optimizer_id.read():
        table.set_slots(header.slots, keep_values=False)
        table.optimizer_name = header.optimizer
    elif header.optimizer not in (None, table.optimizer_name):
        with_slots = False
        warnings.warn(
            f"{stored.source} has the slots of {header.optimizer}, and {table.name} is trained "
            f"by {table.optimizer_name}, whose slots start afresh.",
            stacklevel=2,
        )
    table.loaded_at_step = header.step
    _load(table, stored, with_slots)


def replace_rows(table: Table, stored: StoredTable) -> None:
    """Replaces the keys, rows and counters. A key that stays keeps its slots.

    That is how `set_weights` treats an ordinary variable, whose optimizer it does not touch.
    """
    _check_header(table, stored)
    # This pass also finds any damage before the table changes. Each array has one entry to spare,
    # which is the one that `find` points to, with -1, for a new key.
    stays = {part: np.zeros(int(store.size()) + 1, bool) for part, store in table.stores.items()}
    for part, columns in stored.chunks():
        if part in stays:
            stays[part][table.stores[part].find(tf.constant(columns["keys"])).numpy()] = True
    for part, store in table.stores.items():
        store.remove(store.read("keys", tf.constant(np.flatnonzero(~stays[part][:-1]))))
    table.loaded_at_step = stored.header.step if table.is_freshly_loaded() else None
    _load(table, stored, with_slots=False)


def copy(source: Table, target: Table) -> None:
    """Copies the rows and counters, but not the slots, into a table with the same options.

    This worker's part of `source` must include all the keys that it owns in `target`.
    """
    header = header_of(source, with_slots=False)

    def chunks() -> Iterator[Chunk]:
        for part in source.stores:
            for _, columns in own_chunks(source, header, part):
                yield part, {name: values.numpy() for name, values in columns.items()}

    counts = {part: target.partition.count_own(s.keys()) for part, s in source.stores.items()}
    replace(target, StoredTable(source.name, header, chunks), counts)


def _check_header(table: Table, stored: StoredTable) -> None:
    header = stored.header
    # A table that has never had a key fits either type of key.
    for what, theirs, ours in (
        ("rows of width", header.width, table.options.width),
        ("keys of type", header.key_dtype or table.key_dtype, table.key_dtype or header.key_dtype),
    ):
        if theirs != ours:
            raise ValueError(
                f"{stored.source} has {what} {theirs}, and {table.name} has {ours}. No table "
                "was changed; restore into a layer like the one that was saved."
            )


def _load(table: Table, stored: StoredTable, with_slots: bool) -> None:
    table.step.assign(stored.header.step)
    if stored.header.key_dtype:
        table.set_key_dtype(stored.header.key_dtype)
    for part, columns in stored.chunks():
        if part in table.stores:
            wanted = (name for name in columns if with_slots or not name.startswith(SLOT))
            put(table, part, {name: columns[name] for name in wanted})
