"""Rewrites a checkpoint's tables for another number of shards, holding one shard at a time."""

import os
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from weightbook._base import files
from weightbook.embeddings._storage.checkpoints import shard_files as _shards
from weightbook.embeddings._storage.saved_model import POINTER
from weightbook.embeddings._storage.schema import Chunk, Contents
from weightbook.embeddings._table import hashing as _keys


def reshard(prefix: str, folder: str, shards: int, only: Sequence[str] = ()) -> str:
    """Writes the checkpoint into a new folder, under its own name, and gives that prefix.

    With `only`, the tables that have other names keep their number of shards.
    """
    reader = _shards.Reader(prefix)
    if not reader.tables:
        raise ValueError(f"{prefix} holds no dynamic table, so it has nothing to reshard.")
    tables = {path: reader.contents(path) for path in reader.tables}
    names = [contents.header.name for contents in tables.values()]
    if unknown := set(only) - {*names, *tables}:
        raise ValueError(f"{prefix} has no table {min(unknown)!r}. It has {names}.")

    name = os.path.basename(prefix)
    with files.staging(folder) as staged:
        parts: list[str] = []
        for path, contents in tables.items():
            is_chosen = not only or {path, contents.header.name} & set(only)
            count = shards if is_chosen else reader.tables[path]
            for shard, chunks in enumerate(_dealt(contents, count, f"{staged}-spill")):
                parts.append(f"{staged}-{len(parts)}")
                own = _shards.shard_name(path, shard, count)
                _shards.write(parts[-1], _shards.tensors_of(own, contents.header, chunks))
        parts.append(f"{staged}-others")
        others = (name for name in reader.others if not name.startswith(POINTER))
        _shards.write(parts[-1], {name: reader.any_tensor(name) for name in others})
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts,
            destination_prefix=os.path.join(staged, name),
            delete_old_dirs=False,
        )
        tf.compat.v1.train.update_checkpoint_state(staged, name)
        files.move_folder(staged, folder)
    return tf.io.gfile.join(folder, name)


def _dealt(contents: Contents, shards: int, spill: str) -> Iterator[Iterator[Chunk]]:
    """The chunks of each new shard. They wait on disk, so that the table is read only once."""
    pieces: list[list[tuple[str, str]]] = [[] for _ in range(shards)]
    for i, (part, columns) in enumerate(contents.chunks()):
        owners = _keys.shard_of(columns["keys"], shards).numpy()
        tensors: dict[str, np.ndarray] = {}
        order = np.argsort(owners, kind="stable")
        present, starts = np.unique(owners[order], return_index=True)
        for shard, rows in zip(present, np.split(order, starts[1:]), strict=False):
            tensors |= {f"{shard}/{name}": values[rows] for name, values in columns.items()}
            pieces[shard].append((part, os.path.join(spill, str(i))))
        if tensors:
            _shards.write(os.path.join(spill, str(i)), tensors)

    def chunks(shard: int) -> Iterator[Chunk]:
        for part, file in pieces[shard]:
            reader = tf.compat.v1.train.NewCheckpointReader(file)
            yield (
                part,
                {n: reader.get_tensor(f"{shard}/{n}") for n in contents.header.columns(part)},
            )

    return map(chunks, range(shards))
