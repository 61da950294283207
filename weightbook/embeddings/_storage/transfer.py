"""Moves a table's rows in and out, a chunk at a time. All of this runs eagerly."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from weightbook.embeddings._storage.schema import ROWS, Chunk, Contents, Header
from weightbook.embeddings._table import eviction as _usage
from weightbook.embeddings._table import hashing as _keys
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.resources import at_once
from weightbook.embeddings._table.table import Table

Result = TypeVar("Result")


def header_of(table: Table, slots: bool = True) -> Header:
    options = table.options
    optimizer = (table.optimizer, table.slots) if slots else (None, {})
    with at_once():
        step = int(table.step.read())
    return Header(
        *(table.name, options.width, options.dtype, table.key_dtype),
        *(step, bool(options.max_size), *optimizer),
    )


def own_chunks(
    table: Table, header: Header, part: str, shard: int | None = None
) -> Iterator[Chunk]:
    """This worker's rows, or those of one of its shards. Drop them before the table changes."""
    store, step = table.stores[part], header.chunk_size
    size = int(store.size())
    views = {name: store.columns[name].view() for name in header.columns(part)}
    if shard is None or len(table.partition.own_shards) == 1:
        for start in range(0, size, step):
            yield (
                part,
                {name: view[start : min(start + step, size)] for name, view in views.items()},
            )
        return
    rows = tf.where(_keys.shard_of(views["keys"][:size], table.partition.shards) == shard)[:, 0]
    for start in range(0, len(rows), step):
        some = rows[start : start + step]
        yield part, {name: tf.gather(view, some) for name, view in views.items()}


def all_chunks(table: Table, header: Header, parts: Any = None) -> Iterator[Chunk]:
    """The rows of all workers, as arrays. Every worker must take them all."""
    partition = table.partition
    for part in parts or table.stores:
        store = table.stores[part]
        none = {name: store.columns[name].blank(0) for name in header.columns(part)}
        count = -(-int(partition.total(store.size(), "Max")) // header.chunk_size)
        own = itertools.chain(own_chunks(table, header, part), itertools.repeat((part, none)))
        for _, columns in itertools.islice(own, count):
            yield part, {name: partition.gather(x).numpy() for name, x in columns.items()}


def put(table: Table, part: str, columns: dict[str, np.ndarray]) -> None:
    """Sets the given columns for those keys that are this worker's. The last of a repeat counts."""
    store = table.stores[part]
    columns = table.partition.owned({n: x for n, x in columns.items() if n in store.columns})
    keys, places = tf.unique(columns["keys"])
    if len(keys) < len(places):
        last = tf.math.unsorted_segment_max(tf.range(len(places)), places, len(keys)).numpy()
        columns = {name: values[last] for name, values in columns.items()}
    tensors = {name: tf.constant(x, store.columns[name].dtype) for name, x in columns.items()}
    rows = store.index.find(keys)
    first = {"usage": _usage.of(tf.zeros_like(keys), table.step.read())} | tensors
    if tf.reduce_all(rows < 0):
        store.append(keys, first)
    else:
        rows = store.ensure(keys, lambda new: {n: tf.gather(x, new) for n, x in first.items()})
        store.write(rows, tensors)


def count_own(table: Table, contents: Contents) -> dict[str, int]:
    """Reads `contents` through, and raises unless the table can take them."""
    header, counts = contents.header, dict.fromkeys(table.stores, 0)
    for what, stored, own in (
        ("rows of width", header.width, table.options.width),
        ("keys of type", header.key_dtype or table.key_dtype, table.key_dtype or header.key_dtype),
    ):
        if stored != own:
            raise ValueError(
                f"{contents.source} has {what} {stored}, and {table.name} has {own}. No table "
                "was changed; restore into a layer like the one that was saved."
            )
    for part, columns in contents.chunks():
        if part in counts:
            counts[part] += len(table.partition.owned({"keys": columns["keys"]})["keys"])
    return counts


def replace(table: Table, contents: Contents, counts: dict[str, int] | None = None) -> None:
    """Replaces all that the table holds. `counts` come from `count_own`, if that has run."""
    header, counts = contents.header, counts or count_own(table, contents)
    takes_slots = True
    for part, store in table.stores.items():
        store.clear(counts[part])
    # An optimizer's traced steps hold on to its columns, so those must stay.
    if not table.owner.read():
        table.set_slots(header.slots, keep=False)
        table.optimizer = header.optimizer
    elif header.optimizer not in (None, table.optimizer):
        takes_slots = False
        warnings.warn(
            f"{contents.source} has the slots of {header.optimizer}, and {table.name} is trained "
            f"by {table.optimizer}, whose slots start afresh.",
            stacklevel=2,
        )
    table.step.assign(header.step)
    table.loaded_at = header.step
    _fill(table, contents, takes_slots)


def set_rows(table: Table, contents: Contents) -> None:
    """Makes these the table's rows. The keys that stay keep their slots, as weights do."""
    count_own(table, contents)
    for part, store in table.stores.items():
        kept = np.zeros(int(store.size()) + 1, bool)  # The last is for the keys that are not here.
        for _, columns in (chunk for chunk in contents.chunks() if chunk[0] == part):
            kept[store.index.find(tf.constant(columns["keys"])).numpy()] = True
        store.remove(store.read("keys", tf.constant(np.flatnonzero(~kept[:-1]))))
    is_untrained = table.loaded_at == int(table.step.read())
    table.step.assign(contents.header.step)
    table.loaded_at = contents.header.step if is_untrained else None
    _fill(table, contents, takes_slots=False)


def _fill(table: Table, contents: Contents, takes_slots: bool) -> None:
    if contents.header.key_dtype:
        table.declare(contents.header.key_dtype)
    plain = header_of(table, slots=False).columns(ROWS)
    for part, columns in contents.chunks():
        if part in table.stores:
            takes_all = takes_slots or part != ROWS
            put(table, part, {n: x for n, x in columns.items() if takes_all or n in plain})


def on_all_workers(partition: Partition, action: Callable[[], Result]) -> Result:
    """Calls `action`. If it fails on any worker, all of them raise."""
    failure: Exception | None = None
    try:
        result = action()
    except (ValueError, OSError) as error:
        failure = error
    kind = "OSError" if isinstance(failure, OSError) else "ValueError"
    outcomes = partition.gather_text(f"{kind} {failure}" if failure else "")
    if failure:
        raise failure
    for worker, outcome in enumerate(outcomes):
        if outcome:
            kind, _, message = outcome.partition(" ")
            raise (OSError if kind == "OSError" else ValueError)(f"On worker {worker}: {message}")
    return result
