"""Keeps the copies of a table alike, where each of Horovod's ranks has the whole of it."""

import numpy as np
import safetensors.numpy
import tensorflow as tf

from weightbook.distribute._cluster.world import World, entered
from weightbook.distribute._collectives.transfer import broadcast_bytes
from weightbook.embeddings._storage import keras_files, transfer
from weightbook.embeddings._table import calls
from weightbook.embeddings._table.host import HOST, eagerly_on_host
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.table import Table


def broadcast(table: Table, workers: World, root: int) -> None:
    """Gives every worker the rows, slots and counters of `root`, also from inside a graph."""

    def send(tables: list[Table]) -> list[np.ndarray]:
        (table,) = tables
        with eagerly_on_host(), entered(workers):
            arrays = {"is_fresh": np.array([table.is_freshly_loaded()])}
            if workers.worker == root:
                keras_files.write(table, arrays, with_slots=True)
            data = broadcast_bytes(safetensors.numpy.save(arrays), root)
            arrays = safetensors.numpy.load(data)
            # The root loads them too, so that all start their next delta and their expiry afresh.
            transfer.replace(table, keras_files.read(arrays, f"Rank {root}'s {table.name}"))
            if not arrays["is_fresh"]:  # Otherwise a new optimizer would take over the old slots.
                table.loaded_at_step = None
        return []

    calls.Call(send, [table], [], []).run(workers)


def share_texts(table: Table, workers: World, keys: tf.Tensor) -> None:
    """Tells the other workers the strings behind these keys, which only this one has looked up."""
    with tf.device(HOST):
        everyone, keys = Partition(workers, workers.workers), tf.unique(keys).y
        texts = everyone.all_gather(table.recent_texts.lookup(keys))
        table.recent_texts.insert(everyone.all_gather(keys), texts)
