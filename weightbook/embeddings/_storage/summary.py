"""Describes the dynamic tables of a checkpoint or a model, for `weightbook inspect`."""

import math
from typing import Any

import keras
import tensorflow as tf

from weightbook.embeddings._storage import transfer
from weightbook.embeddings._storage.checkpoints import shard_files
from weightbook.embeddings._storage.schema import Header
from weightbook.embeddings._storage.state import tables_of
from weightbook.embeddings._table.table import ROWS, WAITING


def tables_of_checkpoint(prefix: str) -> list[dict[str, Any]]:
    """A description of each table. Only the shards' headers and sizes are read."""
    reader, tables = shard_files.Reader(prefix), []
    for path, count in reader.tables.items():
        shards = [reader.shard(path, number) for number in range(count)]
        keys = [sum(shard.chunk_sizes[ROWS]) for shard in shards]
        waiting = [sum(shard.chunk_sizes[WAITING]) for shard in shards]
        files = [{"file": shard.file, "keys": n} for shard, n in zip(shards, keys, strict=True)]
        description = _describe(shards[0].header, sum(keys), sum(waiting), count)
        tables.append(description | {"path": path, "files": files})
    return tables


def tables_of_model(model: keras.Layer) -> list[dict[str, Any]]:
    """A description of each table, with the keys that this process holds."""
    tables = []
    for table in tables_of(model):
        sizes = {part: store.size for part, store in table.stores.items()}
        header = transfer.header_of(table)
        tables.append(_describe(header, sizes[ROWS], sizes.get(WAITING, 0), table.partition.shards))
    return tables


def _describe(header: Header, keys: int, waiting: int, shards: int) -> dict[str, Any]:
    # The header does not tell how long the strings are, so their bytes are left out.
    columns = (column for name, column in header.columns(ROWS).items() if name != "texts")
    row_bytes = sum(tf.as_dtype(dtype).size * math.prod(shape) for dtype, shape in columns)
    return {
        "name": header.name,
        "keys": keys,
        "key_dtype": header.key_dtype,
        "width": header.width,
        "dtype": header.row_dtype or header.dtype,
        "bytes": keys * row_bytes,
        "shards": shards,
        "steps": header.step,
        "optimizer": header.optimizer,
        "slots": list(header.slots),
        "waiting": waiting,
    }
