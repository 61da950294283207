"""Makes `tf.train.Checkpoint` and SavedModel write and read tables.

TensorFlow calls `_save` and `_restore` with all the tables of a checkpoint. Each worker writes
and reads only its own shards, so no worker ever holds a whole table.
"""

import dataclasses
import functools
import os
import tempfile
import time
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from weightbook import distribute
from weightbook._base import files
from weightbook._compat import tf_checkpoints, tf_functions
from weightbook.embeddings._storage import transfer
from weightbook.embeddings._storage.checkpoints import deferred_restore, shard_files
from weightbook.embeddings._storage.saved_model import TableLoader
from weightbook.embeddings._storage.schema import StoredTable
from weightbook.embeddings._storage.state import TableState
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.resources import eagerly_on_host
from weightbook.embeddings._table.table import ROWS, Table

# Checkpoints store this name, as "weightbook.tables".
_SAVER_NAME = "tables"
# How often a worker looks whether the chief has finished. A save takes up to this much longer.
_POLL_SECONDS = 0.02


def register() -> None:
    tf_checkpoints.register_saver(_SAVER_NAME, (TableState, TableLoader), _save, _restore)


@dataclasses.dataclass
class _TableToSave:
    """A table, and how much of it to write.

    Attributes:
        table: The table.
        rows_only: Whether it is only exported for serving, and so needs no slots or counters.
        path_tensor: In a SavedModel, the tensor that must tell the `TableLoader` the table's path.
    """

    table: Table
    rows_only: bool
    path_tensor: str | None = None

    def tensors(self, path: str, shard: int) -> dict[str, Any]:
        table = self.table
        header = transfer.rows_only_header(table) if self.rows_only else transfer.header_of(table)
        parts = [ROWS] if self.rows_only else table.stores
        chunks = (c for part in parts for c in transfer.own_chunks(table, header, part, shard))
        name = shard_files.shard_name(path, shard, table.partition.shards)
        return shard_files.shard_tensors(name, header, chunks)


def _save(trackables: Mapping[str, Any], saver_prefix: tf.Tensor) -> list[tf.Tensor]:
    """Returns the prefixes of the shards' files, which TensorFlow merges into the checkpoint."""
    # An export also traces a saver into its graph. That one leaves tables to `TableLoader`.
    if tf_functions.is_saving():
        return []
    entries = _tables_to_save(trackables)
    partition = _with_most_workers(entry.table for entry in entries.values())

    def write(saver_prefix: tf.Tensor) -> tf.Tensor:
        with eagerly_on_host():
            prefix = tf_checkpoints.checkpoint_prefix(saver_prefix.numpy().decode(), _SAVER_NAME)
            prefix = os.path.abspath(prefix) if files.is_local(prefix) else prefix
            chief_prefix = partition.all_gather_text(prefix)[0]
            shard_prefixes = _write_own_shards(entries, partition, chief_prefix)
        if partition.is_chief:
            return tf.constant(shard_prefixes)
        _wait_until_merged(shard_prefixes[-1])
        # TensorFlow goes on to write this worker's copy of the ordinary variables. That must not
        # overwrite the chief's checkpoint.
        if os.path.realpath(prefix) == os.path.realpath(chief_prefix):
            prefix = os.path.join(_scratch_folder().name, "unused")
        return tf.constant([prefix])

    is_eager = tf.executing_eagerly()
    prefixes = write(saver_prefix) if is_eager else tf.py_function(write, [saver_prefix], tf.string)
    if partition.is_chief:
        return tf.unstack(prefixes, sum(entry.table.partition.shards for entry in entries.values()))
    tf_checkpoints.redirect_save(tf.reshape(prefixes, []))
    return []


def _tables_to_save(trackables: Mapping[str, Any]) -> dict[str, _TableToSave]:
    """Each table once, sorted by path. A SavedModel may hold its state, its loader, or both."""
    entries = {
        path: _TableToSave(state.table, rows_only=False)
        for path, state in trackables.items()
        if isinstance(state, TableState)
    }
    for path, loader in trackables.items():
        if isinstance(loader, TableLoader):
            entry = next((e for e in entries.values() if e.table is loader.table), None)
            entry = entry or entries.setdefault(path, _TableToSave(loader.table, rows_only=True))
            entry.path_tensor = loader.path_tensor
    return dict(sorted(entries.items()))


def _with_most_workers(tables: Iterable[Table]) -> Partition:
    """If any table is spread over the workers, all of them take part in the save or restore."""
    return max((table.partition for table in tables), key=lambda p: p.world.workers)


def _write_own_shards(
    entries: dict[str, _TableToSave], partition: Partition, chief_prefix: str
) -> list[str]:
    """Writes beside the chief's checkpoint, and returns the prefixes of every worker's shards."""
    shards = [(p, s) for p, entry in entries.items() for s in range(entry.table.partition.shards)]
    start = tf_checkpoints.temporary_prefix(chief_prefix)
    prefixes = [f"{start}shard-{i:05}" for i in range(len(shards))]
    # Workers that export to one folder each write their own graph there, and any may be the last.
    # So the checkpoint must hold the path under the name that each of these graphs looks for.
    path_tensors = {
        path: dict.fromkeys(partition.all_gather_text(entry.path_tensor), path)
        for path, entry in entries.items()
        if entry.path_tensor
    }

    def write() -> None:
        for (path, shard), prefix in zip(shards, prefixes, strict=True):
            own = entries[path].table.partition
            # Every worker has all of a table that is not split, and the chief writes it.
            if shard in own.own_shards and (own.is_split or partition.is_chief):
                extra = path_tensors.get(path, {}) if shard == 0 else {}
                shard_files.write(prefix, entries[path].tensors(path, shard) | extra)

    partition.run_or_fail_together(write)
    return prefixes


def _wait_until_merged(shard_prefix: str) -> None:
    """The chief's merge removes each shard's own index, once the checkpoint is whole."""
    deadline = time.monotonic() + distribute.worker_timeout()
    while tf.io.gfile.exists(f"{shard_prefix}.index"):
        if time.monotonic() > deadline:
            raise ConnectionError(distribute.lost_worker_message())
        time.sleep(_POLL_SECONDS)


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """One folder for the process, which is removed when it exits."""
    return tempfile.TemporaryDirectory(prefix="weightbook-")


def _restore(trackables: Mapping[str, Any], prefix: tf.Tensor) -> None:
    tables = {path: x.table for path, x in trackables.items() if isinstance(x, TableState)}
    if tf_functions.is_saving() or not tables:
        return

    def read(prefix: tf.Tensor) -> None:
        with eagerly_on_host():
            _read_tables(dict(sorted(tables.items())), prefix.numpy().decode())

    if tf.executing_eagerly():
        read(prefix)
    else:
        tf.py_function(read, [prefix], [])
    with tf.init_scope():
        deferred_restore.take_over_running_restore()


def _read_tables(tables: dict[str, Table], prefix: str) -> None:
    """Reads all shards once to check them, on every worker, before it changes any table."""
    partition = _with_most_workers(tables.values())

    def check() -> list[tuple[Table, StoredTable, dict[str, int]]]:
        reader, checked = shard_files.Reader(prefix), []
        for path, table in tables.items():
            stored = reader.contents(path, table.partition.shards, table.partition.own_shards)
            checked.append((table, stored, transfer.check_and_count(table, stored)))
        return checked

    checked = partition.run_or_fail_together(check)
    headers = repr([stored.header for _, stored, _ in checked])
    if len(set(partition.all_gather_text(headers))) > 1:
        raise ValueError(
            f"The workers are restoring different checkpoints; this one has {prefix}. No table was "
            "changed. Give all of them the chief's."
        )
    for table, stored, counts in checked:
        transfer.replace(table, stored, counts)
