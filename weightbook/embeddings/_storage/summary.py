"""What `weightbook inspect` says of dynamic tables."""

import math
from typing import Any

import keras
import numpy as np

from weightbook import distribute
from weightbook.embeddings._storage import transfer as _transfer
from weightbook.embeddings._storage.checkpoints import shard_files as _shards
from weightbook.embeddings._storage.schema import ROWS, WAITING, Header


def of_checkpoint(prefix: str) -> list[dict[str, Any]]:
    """Reads only each shard's header and counts."""
    reader, tables = _shards.Reader(prefix), []
    for path, count in reader.tables.items():
        shards = [reader.shard(path, shard) for shard in range(count)]
        keys, waiting = ([sum(shard.sizes[part]) for shard in shards] for part in (ROWS, WAITING))
        files = [{"file": shard.file, "keys": n} for shard, n in zip(shards, keys, strict=True)]
        summary = _summary(shards[0].header, sum(keys), sum(waiting), count)
        tables.append(summary | {"path": path, "files": files})
    return tables


def of_model(model: keras.Layer) -> list[dict[str, Any]]:
    tables = []
    for table in (state.table for state in distribute.external_states(model.weights)):
        sizes = {part: int(store.size()) for part, store in table.stores.items()}
        header = _transfer.header_of(table)
        tables.append(_summary(header, sizes[ROWS], sizes.get(WAITING, 0), table.partition.shards))
    return tables


def _summary(header: Header, keys: int, waiting: int, shards: int) -> dict[str, Any]:
    columns = (column for name, column in header.columns(ROWS).items() if name != "texts")
    row_bytes = sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in columns)
    return {
        "name": header.name,
        "keys": keys,
        "key_dtype": header.key_dtype,
        "width": header.width,
        "dtype": header.dtype,
        "bytes": keys * row_bytes,
        "shards": shards,
        "steps": header.step,
        "optimizer": header.optimizer,
        "slots": list(header.slots),
        "waiting": waiting,
    }
