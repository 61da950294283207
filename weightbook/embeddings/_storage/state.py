"""A table, as checkpoints, exporters and copies of a model meet it."""

import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook import distribute
from weightbook._compat import tf_checkpoints
from weightbook.embeddings._storage import transfer as _transfer
from weightbook.embeddings._storage.saved_model import Served
from weightbook.embeddings._storage.schema import ROWS, Contents
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.resources import at_once
from weightbook.embeddings._table.table import Table


class TableState(distribute.ExternalState, tf_checkpoints.ExportsMore):
    def __init__(self, table: Table) -> None:
        self.table, self.name = table, table.name
        self._served: Served | None = None

    def exported(self) -> dict[str, Any]:
        return {"served": self.served()}

    def served(self) -> Served:
        self._served = self._served or Served(self.table)
        return self._served

    def copy(self) -> "TableState":
        source, world = self.table, distribute.world_of(tf.distribute.get_strategy()).of_workers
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

    def nbytes(self) -> int:
        options = self.table.options
        with at_once():
            count = int(self.table.partition.total(self.table.rows.size()))
        return count * (8 + options.width * np.dtype(options.dtype).itemsize)

    def checksum(self) -> int:
        table, total = self.table, zlib.crc32(repr(self.table.options.initial).encode())
        own = np.zeros(1, np.int64)
        with at_once():
            for _, chunk in _transfer.own_chunks(table, _transfer.header_of(table, False), ROWS):
                rows = [tf.bitcast(chunk["keys"], tf.uint8), tf.fingerprint(chunk["values"])]
                own += tf.bitcast(tf.fingerprint(tf.concat(rows, 1)), tf.int64).numpy().sum()
            return total + int(table.partition.gather(own).numpy().sum())
