"""Moves rows out of a table and into it, one chunk at a time. Every file format builds on this.

Except for the headers, call these functions inside `eagerly_on_host`.
"""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.embeddings._storage import checks
from weightbook.embeddings._storage.schema import Chunk, Header, StoredTable
from weightbook.embeddings._table import hashing, usage
from weightbook.embeddings._table.resources import eagerly_on_host
from weightbook.embeddings._table.table import ROWS, SLOT, Table


def header_of(table: Table, with_slots: bool = True) -> Header:
    options = table.options
    with eagerly_on_host():
        step, evicted = int(table.step.read()), int(table.evicted.read()) if table.evicted else 0
    return Header(
        name=table.name,
        width=options.width,
        dtype=options.dtype,
        key_dtype=table.key_dtype,
        step=step,
        has_usage="usage" in table.rows.columns,
        optimizer=table.optimizer_name if with_slots else None,
        slots=table.slots if with_slots else {},
        row_dtype=None if options.row_dtype == options.dtype else options.row_dtype,
        evicted=evicted,
        last_delta=table.last_delta,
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
    with table.lock.held():
        size = int(store.size())
        views = {name: store.columns[name].view() for name in header.columns(part)}
    if shard is None or len(table.partition.own_shards) == 1:
        for start in range(0, size, chunk_size):
            end = min(start + chunk_size, size)
            yield part, {name: view[start:end] for name, view in views.items()}
        return
    rows = tf.where(hashing.shard_of(views["keys"][:size], table.partition.shards) == shard)[:, 0]
    for start in range(0, len(rows), chunk_size):
        chunk_rows = rows[start : start + chunk_size]
        yield part, {name: tf.gather(view, chunk_rows) for name, view in views.items()}


def all_chunks(table: Table, header: Header, part: str) -> Iterator[dict[str, np.ndarray]]:
    """The columns that `header` lists, as arrays, for the keys of all workers.

    Each chunk is a collective, so every worker must read to the end.
    """
    own = (columns for _, columns in own_chunks(table, header, part))
    return gather_chunks(table, own, header, part)


def empty_chunk(table: Table, header: Header, part: str) -> dict[str, tf.Tensor]:
    return {n: table.stores[part].columns[n].default_rows(0) for n in header.columns(part)}


def gather_chunks(
    table: Table, own: Iterable[Mapping[str, Any]], header: Header, part: str
) -> Iterator[dict[str, np.ndarray]]:
    """Joins each chunk with those of the other workers. One that has run out sends no rows."""
    partition, chunks = table.partition, iter(own)
    while partition.any_worker((chunk := next(chunks, None)) is not None):
        chunk = chunk or empty_chunk(table, header, part)
        if partition.is_split:
            chunk = {name: partition.all_gather(values) for name, values in chunk.items()}
        yield {name: x.numpy() if isinstance(x, tf.Tensor) else x for name, x in chunk.items()}


def put(table: Table, part: str, columns: dict[str, np.ndarray], add_keys: bool = True) -> None:
    """Writes the given columns, for those of the "keys" that this worker owns.

    If a key repeats, its last entry counts. Columns that the table lacks are ignored, and so are
    keys that it lacks, unless `add_keys` is true.
    """
    store = table.stores[part]
    columns = table.partition.select_own({n: x for n, x in columns.items() if n in store.columns})
    if (padding := table.options.padding_key) is not None and padding in columns["keys"]:
        columns = {name: values[columns["keys"] != padding] for name, values in columns.items()}
    keys, positions = tf.unique(columns["keys"])
    if len(keys) < len(positions):
        last = tf.math.unsorted_segment_max(tf.range(len(positions)), positions, len(keys)).numpy()
        columns = {name: values[last] for name, values in columns.items()}

    def select(mask: np.ndarray) -> dict[str, tf.Tensor]:
        chosen = slice(None) if mask.all() else mask  # A slice does not copy.
        dtypes = {name: store.columns[name].dtype.as_numpy_dtype for name in columns}
        return {n: tf.constant(x[chosen].astype(dtypes[n], copy=False)) for n, x in columns.items()}

    with table.lock.writing():
        rows = store.find(keys).numpy()
        is_new = rows < 0
        if not is_new.all():
            store.write(tf.constant(rows[~is_new]), select(~is_new))
        if add_keys and is_new.any():
            new = select(is_new)
            if "usage" in store.columns and "usage" not in new:
                # Keys without counters count as seen just now, so they are not the oldest.
                new["usage"] = usage.entries(tf.zeros_like(new["keys"]), table.step.read())
            store.append(new["keys"], new)
        if part == ROWS:
            table.changes.add(keys)


def remove(table: Table, keys: Any) -> None:
    """Forgets these keys, whether they have a row or are waiting for one."""
    distinct = tf.unique(keys).y
    with table.lock.writing():
        for part in table.stores:
            table.remove(part, distinct)


def check_and_count(table: Table, stored: StoredTable) -> dict[str, int]:
    """Reads `stored` to its end, and raises if it is damaged or does not fit the table.

    Returns:
        How many of its keys this worker owns, for each part.
    """
    checks.check_header(stored, table.name, table.options.width, table.key_dtype)
    counts = dict.fromkeys(table.stores, 0)
    for part, columns in stored.chunks():
        if part in counts:
            checks.check_range(table, columns.get("values", ()), stored.source)
            counts[part] += table.partition.count_own(columns["keys"])
    return counts


def replace(table: Table, stored: StoredTable, counts: dict[str, int] | None = None) -> None:
    """Replaces everything that the table holds, once `stored` is known to be whole.

    A caller that has already run `check_and_count` passes its result as `counts`.
    """
    counts = counts or check_and_count(table, stored)
    with table.lock.writing():  # Lookups wait until the table is whole again.
        for part, store in table.stores.items():
            store.clear(capacity=counts[part])
        table.loaded_at_step = stored.header.step
        _load(table, stored, with_slots=_take_slots(table, stored))


def _take_slots(table: Table, stored: StoredTable) -> bool:
    """Gives the table the stored slots' columns if it can. Returns whether to load their values."""
    header = stored.header
    # Once an optimizer is attached its columns must stay, because its traced steps refer to them.
    if not table.optimizer_id.read():
        table.set_slots(header.slots, keep_values=False)
        table.optimizer_name = header.optimizer
    elif header.optimizer not in (None, table.optimizer_name):
        warnings.warn(
            f"{stored.source} has the slots of {header.optimizer}, and {table.name} is trained "
            f"by {table.optimizer_name}, whose slots start afresh.",
            stacklevel=2,
        )
        return False
    return True


def replace_rows(table: Table, stored: StoredTable) -> None:
    """Replaces the keys, rows and counters. A key that stays keeps its slots.

    That is how `set_weights` treats an ordinary variable, whose optimizer it does not touch.
    """
    checks.check_header(stored, table.name, table.options.width, table.key_dtype)
    # This pass also finds any damage before the table changes.
    kept = {part: [np.zeros(0, np.int64)] for part in table.stores}
    for part, columns in stored.chunks():
        if part in kept:
            checks.check_range(table, columns.get("values", ()), stored.source)
            is_here = table.stores[part].find(tf.constant(columns["keys"])).numpy() >= 0
            kept[part].append(columns["keys"][is_here])
    for part, store in table.stores.items():
        gone = np.setdiff1d(store.index.keys(), np.concatenate(kept[part]), assume_unique=True)
        with table.lock.writing():
            table.remove(part, tf.constant(gone))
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


def _load(table: Table, stored: StoredTable, with_slots: bool) -> None:
    header = stored.header
    table.changes.stop()  # The next delta must hold everything.
    table.step.assign(header.step)
    if table.evicted:
        table.evicted.assign(header.evicted)
    if header.key_dtype:
        table.set_key_dtype(header.key_dtype)
    for part, columns in stored.chunks():
        if part in table.stores:
            wanted = (name for name in columns if with_slots or not name.startswith(SLOT))
            put(table, part, {name: columns[name] for name in wanted})
    if table.next_scan:
        table.next_scan.assign(0)
    table.last_delta = header.last_delta
