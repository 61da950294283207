"""Rewrites a checkpoint's tables for another number of shards, with one shard in memory at once."""

import os
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from weightbook._base import files, tensor_files
from weightbook.embeddings._storage.checkpoints import shard_files
from weightbook.embeddings._storage.saved_model import PATH_TENSOR_PREFIX
from weightbook.embeddings._storage.schema import Chunk, StoredTable
from weightbook.embeddings._table import hashing


def reshard(prefix: str, folder: str, shards: int, only: Sequence[str] = ()) -> str:
    """Writes the checkpoint into a new folder, under the same name, and returns the new prefix.

    Args:
        prefix: The checkpoint to read.
        folder: The folder to create.
        shards: The new number of shards.
        only: The names or paths of the tables to change. By default, all of them.
    """
    reader = shard_files.Reader(prefix)
    if not reader.tables:
        raise ValueError(f"{prefix} holds no dynamic table, so it has nothing to reshard.")
    tables = {path: reader.contents(path) for path in reader.tables}
    table_names = [stored.header.name for stored in tables.values()]
    if unknown := set(only) - {*table_names, *tables}:
        raise ValueError(f"{prefix} has no table {min(unknown)!r}. It has {table_names}.")

    name = os.path.basename(prefix)
    with files.staging(folder) as staged:
        parts: list[str] = []
        for path, stored in tables.items():
            is_chosen = not only or {path, stored.header.name} & set(only)
            count = shards if is_chosen else reader.tables[path]
            for shard, chunks in enumerate(_split_by_shard(stored, count, f"{staged}-pieces")):
                parts.append(f"{staged}-{len(parts)}")
                shard_name = shard_files.shard_name(path, shard, count)
                shard_files.write(
                    parts[-1], shard_files.shard_tensors(shard_name, stored.header, chunks)
                )
        parts.append(f"{staged}-others")
        # Only a SavedModel's graph reads the path tensors, and the new folder has no graph.
        others = (other for other in reader.other_names if not other.startswith(PATH_TENSOR_PREFIX))
        shard_files.write(parts[-1], {other: reader.other_tensor(other) for other in others})
        tensor_files.merge(parts, os.path.join(staged, name))
        tf.compat.v1.train.update_checkpoint_state(staged, name)
        files.move_folder(staged, folder)
    return tf.io.gfile.join(folder, name)


def _split_by_shard(stored: StoredTable, shards: int, scratch: str) -> Iterator[Iterator[Chunk]]:
    """For each new shard, its chunks.

    Each old chunk is split by shard and written to the folder `scratch`. So the table is read only
    once, however many shards there are.
    """
    pieces: list[list[tuple[str, str]]] = [[] for _ in range(shards)]  # Their parts and files.
    for i, (part, columns) in enumerate(stored.chunks()):
        file = os.path.join(scratch, str(i))
        new_shards = hashing.shard_of(columns["keys"], shards).numpy()
        order = np.argsort(new_shards, kind="stable")
        present, starts = np.unique(new_shards[order], return_index=True)
        tensors: dict[str, np.ndarray] = {}
        for shard, rows in zip(present, np.split(order, starts[1:]), strict=False):
            tensors |= {f"{shard}/{name}": values[rows] for name, values in columns.items()}
            pieces[shard].append((part, file))
        if tensors:
            shard_files.write(file, tensors)

    def chunks(shard: int) -> Iterator[Chunk]:
        for part, file in pieces[shard]:
            reader, names = (
                tf.compat.v1.train.NewCheckpointReader(file),
                stored.header.columns(part),
            )
            yield part, {name: reader.get_tensor(f"{shard}/{name}") for name in names}

    return map(chunks, range(shards))
