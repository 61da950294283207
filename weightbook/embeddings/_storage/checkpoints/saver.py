"""Makes `tf.train.Checkpoint` and SavedModel write and read tables, each shard by its owner."""

import dataclasses
import functools
import os
import tempfile
import time
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from weightbook import distribute
from weightbook._base import files
from weightbook._compat import tf_checkpoints, tf_functions
from weightbook.embeddings._storage import transfer as _transfer
from weightbook.embeddings._storage.checkpoints import deferred_restore as _late_restore
from weightbook.embeddings._storage.checkpoints import shard_files as _shards
from weightbook.embeddings._storage.saved_model import Served
from weightbook.embeddings._storage.schema import ROWS, Contents
from weightbook.embeddings._storage.state import TableState
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.resources import at_once
from weightbook.embeddings._table.table import Table

_SAVER = "tables"
# TensorFlow adds this to the checkpoint's prefix before it calls `_save`.
_SUFFIX = f"-weightbook.{_SAVER}"


@dataclasses.dataclass
class _Entry:
    """A table to write. One that is only served needs no more than its keys and values."""

    table: Table
    is_trained: bool = False
    pointer: str | None = None


def _entries(trackables: Mapping[str, Any]) -> dict[str, _Entry]:
    entries = {p: _Entry(x.table, True) for p, x in trackables.items() if isinstance(x, TableState)}
    for path, served in trackables.items():
        if isinstance(served, Served):
            entry = next((e for e in entries.values() if e.table is served.table), None)
            entry = entry or entries.setdefault(path, _Entry(served.table))
            entry.pointer = served.pointer
    return dict(sorted(entries.items()))


def _widest(tables: list[Table]) -> Partition:
    return max((table.partition for table in tables), key=lambda p: p.world.workers)


def _save(trackables: Mapping[str, Any], file_prefix: tf.Tensor) -> list[tf.Tensor]:
    """Gives the prefixes of the shards, which TensorFlow merges into the checkpoint."""
    if tf_functions.is_saving():  # A SavedModel's own saver. `Served` does its restoring.
        return []
    entries = _entries(trackables)
    partition = _widest([entry.table for entry in entries.values()])

    def write(prefix: tf.Tensor) -> tf.Tensor:
        with at_once():
            paths = _write(entries, partition, prefix.numpy().decode().removesuffix(_SUFFIX))
        return tf.constant(paths)

    is_eager = tf.executing_eagerly()
    paths = write(file_prefix) if is_eager else tf.py_function(write, [file_prefix], tf.string)
    if partition.world.worker == 0:
        return tf.unstack(paths, sum(entry.table.partition.shards for entry in entries.values()))
    tf_checkpoints.redirect_save(tf.reshape(paths, []))
    return []


def _write(entries: dict[str, _Entry], partition: Partition, prefix: str) -> list[str]:
    """Writes this worker's shards beside the chief's checkpoint, whatever its own prefix is.

    Returns:
        On the chief, the prefixes of all shards. Elsewhere, once the chief's checkpoint is whole,
        a prefix at which TensorFlow can write this worker's copy of the rest and do no harm.
    """
    prefix = os.path.abspath(prefix) if files.is_local(prefix) else prefix
    chiefs = partition.gather_text(prefix)[0]
    shards = [(p, s) for p, entry in entries.items() for s in range(entry.table.partition.shards)]
    # The folder of TensorFlow's own parts, which it removes once they are merged.
    folder = f"{chiefs}." if chiefs.startswith("s3://") else f"{chiefs}_temp/"
    prefixes = [f"{folder}shard-{i:05}" for i in range(len(shards))]
    # Workers that export to one folder each write their own graph there.
    pointers = {p: partition.gather_text(e.pointer) for p, e in entries.items() if e.pointer}

    def write_own() -> None:
        for (path, shard), destination in zip(shards, prefixes, strict=True):
            own = entries[path].table.partition
            if shard in own.own_shards and (own.is_split or partition.world.worker == 0):
                more = dict.fromkeys(pointers.get(path, []) if shard == 0 else [], path)
                _shards.write(destination, _tensors(path, entries[path], shard) | more)

    _transfer.on_all_workers(partition, write_own)
    if partition.world.worker == 0:
        return prefixes
    deadline = time.monotonic() + distribute.worker_timeout()
    while tf.io.gfile.exists(f"{prefixes[-1]}.index"):
        if time.monotonic() > deadline:
            raise ConnectionError(distribute.lost_worker_message())
        time.sleep(0.02)
    is_chiefs = os.path.realpath(prefix) == os.path.realpath(chiefs)
    return [os.path.join(_spare_folder().name, "unused") if is_chiefs else prefix]


@functools.cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="weightbook-")


def _tensors(path: str, entry: _Entry, shard: int) -> dict[str, Any]:
    table, header = entry.table, _transfer.header_of(entry.table, slots=entry.is_trained)
    if not entry.is_trained:
        header = dataclasses.replace(header, has_usage=False)
    parts = table.stores if entry.is_trained else [ROWS]
    chunks = (c for part in parts for c in _transfer.own_chunks(table, header, part, shard))
    name = _shards.shard_name(path, shard, table.partition.shards)
    return _shards.tensors_of(name, header, chunks)


def _restore(trackables: Mapping[str, Any], merged_prefix: tf.Tensor) -> None:
    tables = {path: x.table for path, x in trackables.items() if isinstance(x, TableState)}
    if tf_functions.is_saving() or not tables:
        return

    def read(prefix: tf.Tensor) -> None:
        with at_once():
            _read(dict(sorted(tables.items())), prefix.numpy().decode())

    if tf.executing_eagerly():
        read(merged_prefix)
    else:
        tf.py_function(read, [merged_prefix], [])
    with tf.init_scope():
        _late_restore.complete_running_restore()


def _read(tables: dict[str, Table], prefix: str) -> None:
    """Reads everything once before it changes any table, on any worker."""
    partition = _widest(list(tables.values()))

    def check() -> list[tuple[Table, Contents, dict[str, int]]]:
        reader, checked = _shards.Reader(prefix), []
        for path, table in tables.items():
            contents = reader.contents(path, table.partition.shards, table.partition.own_shards)
            checked.append((table, contents, _transfer.count_own(table, contents)))
        return checked

    checked = _transfer.on_all_workers(partition, check)
    if len(set(partition.gather_text(repr([contents.header for _, contents, _ in checked])))) > 1:
        raise ValueError(
            f"The workers are restoring different checkpoints; this one has {prefix}. No table was "
            "changed. Give all of them the chief's."
        )
    for arguments in checked:
        _transfer.replace(*arguments)


def register() -> None:
    tf_checkpoints.register_saver(_SAVER, (TableState, Served), _save, _restore)
