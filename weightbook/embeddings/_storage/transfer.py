"""Moves rows out of a table and into it, one chunk at a time. Every file format builds on this."""

import dataclasses
import warnings
from collections.abc import Iterator

import numpy as np

from weightbook.embeddings._storage import checks
from weightbook.embeddings._storage.schema import Chunk, Header, StoredTable
from weightbook.embeddings._table import columns as arrays
from weightbook.embeddings._table import store as stores
from weightbook.embeddings._table.store import Columns
from weightbook.embeddings._table.table import ROWS, SLOT, Table


def header_of(table: Table, with_slots: bool = True) -> Header:
    options, slots = table.options, table.slots if with_slots else {}
    return Header(
        name=table.name,
        width=options.width,
        dtype=options.dtype,
        key_dtype=table.key_dtype,
        step=table.step,
        has_usage="usage" in table.rows.columns,
        optimizer=table.optimizer_name if with_slots else None,
        slots={name: slot.initial_value for name, slot in slots.items()},
        row_dtype=None if options.row_dtype == options.dtype else options.row_dtype,
        evicted=table.evicted,
        last_delta=table.last_delta,
        seed=table.initial.seed,
        slot_widths={name: x.width for name, x in slots.items() if x.width != options.width},
    )


def rows_only_header(table: Table) -> Header:
    """A header for the keys and their values, without the slots and counters that training uses."""
    return dataclasses.replace(header_of(table, with_slots=False), has_usage=False)


def keys_of(table: Table, part: str) -> np.ndarray:
    with table.lock.unchanged:
        return table.stores[part]["keys"].copy()


def own_chunks(
    table: Table, header: Header, part: str, keys: np.ndarray | None = None
) -> Iterator[Columns]:
    """Copies of the columns that `header` lists, for this worker's keys or some of them.

    Another thread may change the table meanwhile. Each key then comes at most once, and whole.
    """
    keys = keys_of(table, part) if keys is None else keys
    for start in range(0, len(keys), header.chunk_size):
        with table.lock.unchanged:
            chunk = table.stores[part].read(keys[start:][: header.chunk_size], header.columns(part))
        yield chunk


def shard_chunks(table: Table, header: Header, part: str, shard: int) -> Iterator[Chunk]:
    """One shard as tensors, which take no memory if it is the only one or lies in files.

    Hold `table.lock.unchanged` until they have been used.
    """
    store, size = table.stores[part], header.chunk_size
    whole = {name: store[name] for name in header.columns(part)}
    if len(table.partition.own_shards) > 1:
        rows = np.flatnonzero(table.partition.shard_of(store["keys"]) == shard)
        for name, values in whole.items():
            stays_in_memory = name in ("keys", "usage", "texts")
            make = arrays.Column if stays_in_memory else table.new_column
            (column := make(values.dtype, values.shape[1:])).reserve(len(rows), 0)
            whole[name] = values.take(rows, 0, column.array, "clip")
    for start in range(0, len(whole["keys"]), size):
        yield part, {name: arrays.as_tensor(x[start : start + size]) for name, x in whole.items()}


def all_chunks(
    table: Table, header: Header, part: str, keys: np.ndarray | None = None
) -> Iterator[Columns]:
    """`own_chunks`, each joined with those of the other workers. All must read to the end."""
    partition, chunks = table.partition, own_chunks(table, header, part, keys)
    while partition.total(int((chunk := next(chunks, None)) is not None)):
        chunk = chunk or empty_chunk(header, part)
        yield {name: partition.joined(values) for name, values in chunk.items()}


def empty_chunk(header: Header, part: str) -> Columns:
    return {n: np.zeros((0, *shape), dtype) for n, (dtype, shape) in header.columns(part).items()}


def put(table: Table, part: str, columns: Columns, add_keys: bool = True) -> None:
    """Writes the given columns, for those of the "keys" that this worker owns.

    If a key repeats, its last entry counts. Columns that the table lacks are ignored, and so are
    keys that it lacks, unless `add_keys` is true.
    """
    store = table.stores[part]
    shapes = {name: column.array.shape[1:] for name, column in store.columns.items()}
    columns = {name: x for name, x in columns.items() if x.shape[1:] == shapes.get(name)}
    columns = table.partition.select_own(columns | {"keys": stores.as_keys(columns["keys"])})
    with table.lock:
        keys = columns["keys"]
        kept = stores.last_places(keys)
        kept = kept if add_keys else kept[store.contains(keys[kept])]
        if (padding := table.options.padding_key) is not None:
            kept = kept[keys[kept] != padding]
        if len(kept) < len(keys):
            columns = {name: values[kept] for name, values in columns.items()}
        if part == ROWS:
            table.log_change(columns["keys"])
        # Keys without counters count as seen just now, so they are not the oldest.
        store.put(columns, lambda *_: {"usage": (0, table.step)})


def remove(table: Table, keys: np.ndarray) -> None:
    """Forgets these keys, whether they have a row or are waiting for one."""
    keys = stores.as_keys(keys)
    distinct = keys[stores.last_places(keys)]
    with table.lock:
        for part in table.stores:
            table.remove(part, distinct)


def reserve(table: Table, keys: np.ndarray) -> None:
    """Makes room for these keys, so that a full disk fails before any of them is written."""
    if table.options.directory:
        new = np.count_nonzero(~table.rows.contains(table.partition.own_keys(keys)))
        with table.lock:
            table.rows.reserve(table.rows.size + int(new))


def check_and_count(table: Table, stored: StoredTable) -> dict[str, int]:
    """Reads `stored` to its end, and raises if it is damaged or does not fit the table.

    Returns:
        How many of its keys this worker owns, for each part.
    """
    counts = dict.fromkeys(table.stores, 0)
    for part, keys in _checked_keys(table, stored):
        counts[part] += len(table.partition.own_keys(keys))
    with table.lock:
        table.rows.reserve(counts[ROWS])
    return counts


def _checked_keys(table: Table, stored: StoredTable) -> Iterator[tuple[str, np.ndarray]]:
    """The part and the keys of each chunk, once it is known that the table can take that."""
    checks.check_header(stored, table.name, table.options.width, table.key_dtype)
    for part, columns in stored.chunks():
        if part in table.stores:
            checks.check_range(table, columns.get("values", ()), stored.source)
            yield part, stores.as_keys(columns["keys"])


def replace(table: Table, stored: StoredTable, counts: dict[str, int] | None = None) -> None:
    """Replaces everything that the table holds, once `stored` is known to be whole.

    A caller that has already run `check_and_count` passes its result as `counts`.
    """
    counts = counts or check_and_count(table, stored)
    with table.lock:  # Lookups wait until the table is whole again.
        with_slots = _take_slots(table, stored, counts[ROWS])
        for part, store in table.stores.items():
            store.clear(capacity=counts[part])
        table.loaded_at_step = stored.header.step
        _load(table, stored, with_slots)


def _take_slots(table: Table, stored: StoredTable, count: int) -> bool:
    """Gives the table the stored slots' columns if it can. Returns whether to load their values."""
    header = stored.header
    # Once an optimizer is attached its columns must stay, because its traced steps refer to them.
    if not table.optimizer_ids:
        table.set_slots(header.table_slots, keep_values=False, capacity=count)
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
    # This pass also finds any damage before the table changes.
    kept = {part: [np.zeros(0, np.int64)] for part in table.stores}
    for part, keys in _checked_keys(table, stored):
        kept[part].append(keys)
    reserve(table, np.concatenate(kept[ROWS]))
    with table.lock:
        for part, store in table.stores.items():
            table.remove(part, store.other_keys(np.concatenate(kept[part])))
    table.loaded_at_step = stored.header.step if table.is_freshly_loaded() else None
    _load(table, stored, with_slots=False)


def copy(source: Table, target: Table) -> None:
    """Copies the rows and counters, but not the slots, into a table with the same options.

    This worker's part of `source` must include all the keys that it owns in `target`.
    """
    header = header_of(source, with_slots=False)

    def chunks() -> Iterator[Chunk]:
        return ((part, x) for part in source.stores for x in own_chunks(source, header, part))

    counts = {part: len(target.partition.own_keys(keys_of(source, part))) for part in source.stores}
    replace(target, StoredTable(source.name, header, chunks), counts)


def _load(table: Table, stored: StoredTable, with_slots: bool) -> None:
    header = stored.header
    table.changes, table.accumulated = None, []  # The next delta must hold everything.
    table.step, table.evicted = header.step, header.evicted
    table.take_seed(header.seed)
    if header.key_dtype:
        table.set_key_dtype(header.key_dtype)
    for part, columns in stored.chunks():
        if part in table.stores:
            wanted = (name for name in columns if with_slots or not name.startswith(SLOT))
            put(table, part, {name: columns[name] for name in wanted})
    table.next_scan, table.last_delta = 0, header.last_delta
