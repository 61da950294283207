"""Makes `tf.train.Checkpoint` and SavedModel write tables.

TensorFlow calls `save` with all the tables of a checkpoint. Each worker writes only its own
shards, so no worker ever holds a whole table.
"""

import contextlib
import dataclasses
import functools
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from weightbook._base import files
from weightbook._compat import tf_checkpoints, tf_functions
from weightbook.distribute._cluster.world import (
    has_other_workers,
    lost_worker_message,
    worker_timeout,
)
from weightbook.embeddings._storage import transfer
from weightbook.embeddings._storage.checkpoints import shard_files
from weightbook.embeddings._storage.saved_model import TableLoader
from weightbook.embeddings._storage.state import TableState
from weightbook.embeddings._table.host import eagerly_on_host
from weightbook.embeddings._table.partition import Partition, with_most_workers
from weightbook.embeddings._table.table import ROWS, Table

# Checkpoints store this name, as "weightbook.tables".
NAME = "tables"
CLASSES = TableState, TableLoader
# How often a worker looks whether the chief has finished. A save takes up to this much longer.
_POLL_SECONDS = 0.02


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

    def write(self, prefix: str, path: str, shard: int, extra: dict[str, Any]) -> None:
        table = self.table
        header = transfer.rows_only_header(table) if self.rows_only else transfer.header_of(table)
        parts = [ROWS] if self.rows_only else table.stores
        chunks = (c for part in parts for c in transfer.shard_chunks(table, header, part, shard))
        name = shard_files.shard_name(path, shard, table.partition.shards)
        shard_files.write(prefix, shard_files.shard_tensors(name, header, chunks) | extra)


def choose_prefix(objects: Callable[[], list[Any]], prefix: Any) -> Any:
    """Where this worker's checkpoint goes. It has no shards, so it must not replace the chief's."""
    if not has_other_workers():
        return prefix
    partition = with_most_workers(x.table.partition for x in objects() if isinstance(x, CLASSES))

    def choose(tensor: tf.Tensor) -> tf.Tensor:
        with eagerly_on_host():
            own = tensor.numpy().decode()
            if _chiefs_prefix(partition, own) == _absolute(own) and not partition.is_chief:
                own = os.path.join(_scratch_folder().name, "unused")
            tf.io.gfile.makedirs(os.path.dirname(own) or ".")  # TensorFlow does not, for a tensor.
            return tf.constant(own)

    return tf.reshape(_in_python(choose, prefix), []) if partition.is_split else prefix


def save(trackables: Mapping[str, Any], saver_prefix: tf.Tensor) -> list[tf.Tensor]:
    """Returns the prefixes of the shards' files, which TensorFlow merges into the checkpoint."""
    # An export also traces a saver into its graph. That one leaves tables to `TableLoader`.
    if tf_functions.is_saving():
        return []
    entries = _tables_to_save(trackables)
    partition = with_most_workers(entry.table.partition for entry in entries.values())

    def write(saver_prefix: tf.Tensor) -> tf.Tensor:
        with eagerly_on_host():
            prefix = tf_checkpoints.checkpoint_prefix(saver_prefix.numpy().decode(), NAME)
            shard_prefixes = _write_own_shards(
                entries, partition, _chiefs_prefix(partition, prefix)
            )
        if not partition.is_chief:
            _wait_until_merged(shard_prefixes[-1])
        return tf.constant(shard_prefixes)

    count = sum(entry.table.partition.shards for entry in entries.values())
    prefixes = _in_python(write, saver_prefix)
    return tf.unstack(prefixes, count) if partition.is_chief else []


def _in_python(function: Callable[[tf.Tensor], tf.Tensor], text: Any) -> tf.Tensor:
    """Calls `function` now or, inside a `tf.function`, each time that it runs."""
    text = tf.convert_to_tensor(text)
    return function(text) if tf.executing_eagerly() else tf.py_function(function, [text], tf.string)


def _chiefs_prefix(partition: Partition, own: str) -> str:
    return partition.of_each_worker(_absolute(own))[0]


def _absolute(prefix: str) -> str:
    return os.path.realpath(prefix) if files.is_local(prefix) else prefix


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
        path: dict.fromkeys(partition.of_each_worker(entry.path_tensor), path)
        for path, entry in entries.items()
        if entry.path_tensor
    }

    def write() -> None:
        for (path, shard), prefix in zip(shards, prefixes, strict=True):
            own = entries[path].table.partition
            # Every worker has all of a table that is not split, and the chief writes it.
            if shard in own.own_shards and (own.is_split or partition.is_chief):
                extra = path_tensors.get(path, {}) if shard == 0 else {}
                entries[path].write(prefix, path, shard, extra)

    # Another thread's step waits, so that all the shards of a table are from the same moment.
    with contextlib.ExitStack() as stack:
        for entry in sorted(entries.values(), key=lambda entry: entry.table.id):
            stack.enter_context(entry.table.lock.unchanged)
        partition.run_or_fail_together(write)
    return prefixes


def _wait_until_merged(shard_prefix: str) -> None:
    """The chief's merge removes each shard's own index, once the checkpoint is whole."""
    deadline = time.monotonic() + worker_timeout()
    while tf.io.gfile.exists(f"{shard_prefix}.index"):
        if time.monotonic() > deadline:
            raise ConnectionError(lost_worker_message())
        time.sleep(_POLL_SECONDS)


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """One folder for the process, which is removed when it exits."""
    return tempfile.TemporaryDirectory(prefix="weightbook-")
