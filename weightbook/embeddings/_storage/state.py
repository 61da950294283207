"""The object through which checkpoints, exporters and copies of a model reach a table."""

import functools
import zlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._compat import tf_checkpoints
from weightbook.distribute._cluster.external_state import ExternalState, external_states
from weightbook.distribute._cluster.world import World, entered, world_of
from weightbook.distribute._collectives.transfer import broadcast_bytes
from weightbook.embeddings._storage import keras_files, transfer
from weightbook.embeddings._storage.saved_model import TableLoader
from weightbook.embeddings._table import calls
from weightbook.embeddings._table.host import eagerly_on_host
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.table import ROWS, Table


class TableState(ExternalState, tf_checkpoints.NotAsynchronous, tf_checkpoints.Trackable):
    """Stands for a table in TensorFlow's graph of objects, where `checkpoints.saver` finds it.

    It also implements `ExternalState`, for the packages that know nothing of tables.
    """

    asynchronous_error = "A table cannot be saved while it trains on. Leave out enable_async."
    has_instances = False

    def __init__(self, table: Table) -> None:
        TableState.has_instances = True
        self.table, self.name = table, table.name
        self._loader: TableLoader | None = None

    def saved_model_children(self) -> dict[str, Any]:
        return {"served": self.served()}

    def served(self) -> TableLoader:
        self._loader = self._loader or TableLoader(self.table)
        return self._loader

    def copy(self) -> "TableState":
        partition = self.table.partition
        world = world_of(tf.distribute.get_strategy()).of_workers
        if world.workers > partition.world.workers:  # A copy in their scope is spread over them.
            partition = Partition(world, max(partition.shards, world.workers))
        table = Table(self.name, self.table.options, partition)
        transfer.copy(self.table, table)
        return TableState(table)

    def broadcast(self, workers: World, root: int) -> None:
        if not self.table.partition.is_split:  # Each of Horovod's ranks has the whole table.
            send = functools.partial(_broadcast, workers, root)
            calls.Call(send, [self.table], [], []).run(workers)

    def nbytes(self) -> int:
        options = self.table.options
        row_bytes = options.width * tf.as_dtype(options.row_dtype).size
        return self.table.size() * (tf.int64.size + row_bytes)

    def checksum(self) -> int:
        # A sum of one hash for each key, so the order of the rows and their owners do not matter.
        table, own_sum = self.table, np.zeros(1, np.int64)
        with eagerly_on_host():
            for chunk in transfer.own_chunks(table, transfer.rows_only_header(table), ROWS):
                rows = [tf.bitcast(chunk["keys"], tf.uint8), tf.fingerprint(chunk["values"])]
                own_sum += tf.bitcast(tf.fingerprint(tf.concat(rows, 1)), tf.int64).numpy().sum()
        total = int(table.partition.joined(own_sum).sum())
        return total + zlib.crc32(repr(table.initial).encode())


def tables_of(layer: keras.Layer) -> list[Table]:
    """The dynamic tables that a layer, or any layer inside it, has created so far."""
    return [state.table for state in external_states(layer.weights)]


def _broadcast(workers: World, root: int, tables: list[Table]) -> list[np.ndarray]:
    """Gives every worker the rows, slots and counters of `root`."""
    (table,) = tables
    own = keras_files.to_bytes(table, with_slots=True).tobytes() if workers.worker == root else b""
    with eagerly_on_host(), entered(workers):
        is_fresh = broadcast_bytes(bytes([table.is_freshly_loaded()]), root)[0]
        data = np.frombuffer(broadcast_bytes(own, root), np.uint8)
    # The root loads them too, so that all start their next delta and their expiry afresh.
    transfer.replace(table, keras_files.from_bytes(data, f"Rank {root}'s {table.name}"))
    if not is_fresh:  # Otherwise a new optimizer would take over the old slots.
        table.loaded_at_step = None
    return []
