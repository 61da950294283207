"""Makes `tf.train.Checkpoint` and SavedModel write and read tables, each shard by its owner."""

import dataclasses
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.distribute import _external, _world
from weightbook.embeddings import _late_restore, _private, _shards, _transfer
from weightbook.embeddings._contents import ROWS, Contents
from weightbook.embeddings._exchange import Partition
from weightbook.embeddings._resources import at_once
from weightbook.embeddings._serving import Served
from weightbook.embeddings._table import Table
from weightbook.kernels import _tensorflow_private

_SAVER = "tables"
# TensorFlow adds this to the checkpoint's prefix before it calls `_save`.
_SUFFIX = f"-weightbook.{_SAVER}"


class TableState(_external.State, _private.ExportsMore):
    """A table, as checkpoints, exporters and copies of the model meet it."""

    def __init__(self, table: Table) -> None:
        self.table, self.name = table, table.name
        self._served: Served | None = None

    def exported(self) -> dict[str, Any]:
        return {"served": self.served()}

    def served(self) -> Served:
        self._served = self._served or Served(self.table)
        return self._served

    def copy(self) -> "TableState":
        source, world = self.table, _world.of(tf.distribute.get_strategy()).of_workers
        partition = source.partition
        if world.workers > partition.world.workers:
            partition = Partition(world, max(partition.shards, world.workers))
        table, header = (
            Table(self.name, source.options, partition),
            _transfer.header_of(source, False),
        )

        def chunks() -> Any:
            for part in source.stores:
                for _, columns in _transfer.own_chunks(source, header, part):
                    yield part, {name: values.numpy() for name, values in columns.items()}

        with at_once():
            _transfer.replace(table, Contents(self.name, header, chunks))
        return TableState(table)

    def checksum(self) -> int:
        table, total = self.table, zlib.crc32(repr(self.table.options.initial).encode())
        own = np.zeros(1, np.int64)
        with at_once():
            for _, chunk in _transfer.own_chunks(table, _transfer.header_of(table, False), ROWS):
                rows = [tf.bitcast(chunk["keys"], tf.uint8), tf.fingerprint(chunk["values"])]
                own += tf.bitcast(tf.fingerprint(tf.concat(rows, 1)), tf.int64).numpy().sum()
            return total + int(table.partition.gather(own).numpy().sum())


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
    if _tensorflow_private.is_saving():  # A SavedModel's own saver. `Served` does its restoring.
        return []
    entries = _entries(trackables)
    is_chief = _widest([entry.table for entry in entries.values()]).world.worker == 0
    count = sum(entry.table.partition.shards for entry in entries.values()) if is_chief else 0

    def write(prefix: tf.Tensor) -> tf.Tensor:
        with at_once():
            prefixes = _write(entries, prefix.numpy().decode().removesuffix(_SUFFIX))
        return tf.constant(prefixes[:count], tf.string)

    if tf.executing_eagerly():
        return tf.unstack(write(file_prefix), count)
    return tf.unstack(tf.py_function(write, [file_prefix], tf.string), count)


def _write(entries: dict[str, _Entry], prefix: str) -> list[str]:
    partition = _widest([entry.table for entry in entries.values()])
    chiefs, *others = partition.gather_text(prefix if "://" in prefix else os.path.abspath(prefix))
    if chiefs in others:
        raise ValueError(
            f"Several workers are saving to {prefix}, and TensorFlow would have them overwrite one "
            "another. Give every worker but the chief a temporary folder: its shards still go to "
            "the chief's."
        )
    shards = [(p, s) for p, entry in entries.items() for s in range(entry.table.partition.shards)]
    # The folder of TensorFlow's own parts, which it removes once they are merged.
    folder = f"{chiefs}." if chiefs.startswith("s3://") else f"{chiefs}_temp/"
    prefixes = [f"{folder}shard-{i:05}" for i in range(len(shards))]

    def write_own() -> None:
        for (path, shard), destination in zip(shards, prefixes, strict=True):
            own = entries[path].table.partition
            if shard in own.own_shards and (own.is_split or partition.world.worker == 0):
                _shards.write(destination, _tensors(path, entries[path], shard))

    _transfer.on_all_workers(partition, write_own)
    return prefixes


def _tensors(path: str, entry: _Entry, shard: int) -> dict[str, Any]:
    table, header = entry.table, _transfer.header_of(entry.table, slots=entry.is_trained)
    if not entry.is_trained:
        header = dataclasses.replace(header, has_usage=False)
    parts = table.stores if entry.is_trained else [ROWS]
    chunks = (c for part in parts for c in _transfer.own_chunks(table, header, part, shard))
    name = _shards.shard_name(path, shard, table.partition.shards)
    pointer = {entry.pointer: path} if entry.pointer and not shard else {}
    return _shards.tensors_of(name, header, chunks) | pointer


def _restore(trackables: Mapping[str, Any], merged_prefix: tf.Tensor) -> None:
    tables = {path: x.table for path, x in trackables.items() if isinstance(x, TableState)}
    if _tensorflow_private.is_saving() or not tables:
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
            "changed. Give all of them the chief's, after a barrier if it has just been saved."
        )
    for arguments in checked:
        _transfer.replace(*arguments)


_private.register_saver(_SAVER, (TableState, Served), _save, _restore)
