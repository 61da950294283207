"""Makes `tf.train.Checkpoint` and SavedModel write tables.

TensorFlow calls `save` with all the tables of a checkpoint. Each worker writes only its own
shards, so no worker ever holds a whole table.
"""

import atexit
import contextlib
import functools
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from weightbook._base import files, leftovers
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
from weightbook.embeddings._table.host import eagerly_on_host, in_new_thread
from weightbook.embeddings._table.partition import Partition, with_most_workers
from weightbook.embeddings._table.table import ROWS, Table

# Checkpoints store this name, as "weightbook.tables".
NAME = "tables"
CLASSES = TableState, TableLoader
# How often a worker looks whether the chief has finished. A save takes up to this much longer.
_POLL_SECONDS = 0.02


def choose_prefix(objects: Callable[[], list[Any]], prefix: Any) -> Any:
    """Where this worker's checkpoint goes. It has no shards, so it must not replace the chief's."""
    if not has_other_workers():
        return prefix
    partition = with_most_workers(x.table.partition for x in objects() if isinstance(x, CLASSES))

    def choose(tensor: tf.Tensor) -> tf.Tensor:
        with eagerly_on_host():
            own = tensor.numpy().decode()
            if _chiefs_prefix(partition, own) == _absolute(own) and not partition.is_chief:
                own = os.path.join(_scratch_folder(), "unused")
            tf.io.gfile.makedirs(os.path.dirname(own) or ".")  # TensorFlow does not, for a tensor.
            return tf.constant(own)

    return tf.reshape(_in_python(choose, prefix), []) if partition.is_split else prefix


def save(trackables: Mapping[str, Any], saver_prefix: tf.Tensor) -> list[tf.Tensor]:
    """Returns the prefixes of the shards' files, which TensorFlow merges into the checkpoint."""
    # An export also traces a saver into its graph. That one leaves tables to `TableLoader`.
    if tf_functions.is_saving():
        return []
    tables = _tables_by_path(trackables)
    partition = with_most_workers(table.partition for table in tables.values())

    def write(saver_prefix: tf.Tensor) -> tf.Tensor:
        with eagerly_on_host():
            prefix = tf_checkpoints.checkpoint_prefix(saver_prefix.numpy().decode(), NAME)
            prefixes = _write_own_shards(trackables, partition, _chiefs_prefix(partition, prefix))
        if not partition.is_chief:
            _wait_until_merged(prefixes[-1])
        return tf.constant(prefixes)

    count = sum(table.partition.shards for table in tables.values())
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


def _tables_by_path(trackables: Mapping[str, Any]) -> dict[str, Table]:
    """Each table once, sorted by path. A SavedModel may hold its state, its loader, or both."""
    with_state = {x.table for x in trackables.values() if isinstance(x, TableState)}
    return {
        path: x.table
        for path, x in sorted(trackables.items())
        if isinstance(x, TableState) or x.table not in with_state
    }


def _write_own_shards(
    trackables: Mapping[str, Any], partition: Partition, chief_prefix: str
) -> list[str]:
    """Writes beside the chief's checkpoint, and returns the prefixes of every worker's shards."""
    tables = _tables_by_path(trackables)
    shards = [(path, s) for path, table in tables.items() for s in range(table.partition.shards)]
    start = tf_checkpoints.temporary_prefix(chief_prefix)
    prefixes = [f"{start}shard-{i:05}" for i in range(len(shards))]
    # In a SavedModel, a tensor tells each `TableLoader` its table's path. Workers that export to
    # one folder each write their own graph there, and any may be the last. So the checkpoint must
    # hold the path under the name that each of these graphs looks for.
    names = {x.table: x.path_tensor for x in trackables.values() if isinstance(x, TableLoader)}
    path_tensors = {
        path: dict.fromkeys(partition.of_each_worker(names[table]), path)
        for path, table in tables.items()
        if table in names
    }

    def write() -> None:
        for (path, shard), prefix in zip(shards, prefixes, strict=True):
            own = tables[path].partition
            # Every worker has all of a table that is not split, and the chief writes it.
            if shard in own.own_shards and (own.is_split or partition.is_chief):
                extra = path_tensors.get(path, {}) if shard == 0 else {}
                shard_files.write(prefix, _tensors(trackables[path], path, shard) | extra)

    # Another thread's step waits, so that all the shards of a table are from the same moment.
    with contextlib.ExitStack() as stack:
        for table in sorted(tables.values(), key=lambda table: table.id):
            stack.enter_context(table.lock.unchanged)
        partition.run_or_fail_together(write)
    return prefixes


def _tensors(holder: TableState | TableLoader, path: str, shard: int) -> dict[str, Any]:
    """One shard. A table that is only exported for serving needs no slots or counters."""
    table, is_served = holder.table, isinstance(holder, TableLoader)
    header = transfer.rows_only_header(table) if is_served else transfer.header_of(table)
    parts = [ROWS] if is_served else table.stores
    chunks = (x for part in parts for x in transfer.shard_chunks(table, header, part, shard))
    name = shard_files.shard_name(path, shard, table.partition.shards)
    return shard_files.shard_tensors(name, header, chunks)


def _wait_until_merged(shard_prefix: str) -> None:
    """The chief's merge removes each shard's own index, once the checkpoint is whole."""
    deadline = time.monotonic() + worker_timeout()
    while tf.io.gfile.exists(f"{shard_prefix}.index"):
        if time.monotonic() > deadline:
            raise ConnectionError(lost_worker_message())
        time.sleep(_POLL_SECONDS)


@functools.cache
def _scratch_folder() -> str:
    """One folder for the process, which is removed however that ends."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    # The main thread would get a signal handler for good, and SIGTERM would then wait for each op.
    return in_new_thread(lambda: stack.enter_context(leftovers.temporary_folder()))
