"""`weightbook reshard`."""

from collections.abc import Sequence

import tensorflow as tf

from weightbook import embeddings
from weightbook._base import terminal
from weightbook.cli import _tables

gfile = tf.io.gfile


def run(checkpoint: str, path: str, shards: int, tables: Sequence[str]) -> None:
    prefix = _tables.checkpoint_at(checkpoint)
    if prefix is None:
        raise FileNotFoundError(
            f"{checkpoint} is no checkpoint. Give a prefix such as run/ckpt-3, or its folder."
        )
    if gfile.exists(path) and (not gfile.isdir(path) or gfile.listdir(path)):
        raise FileExistsError(f"{path} is in use. Give a new or empty folder.")
    written = embeddings.reshard(prefix, path, shards, tables)
    _tables.print_tables(embeddings.tables_of_checkpoint(written))
    print(f"Wrote {terminal.printable(written)}")
