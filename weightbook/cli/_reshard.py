"""`weightbook reshard`."""

from collections.abc import Sequence

import tensorflow as tf

from weightbook.cli import _models, _tables
from weightbook.embeddings import _reshard, _summary

gfile = tf.io.gfile


def run(checkpoint: str, path: str, shards: int, tables: Sequence[str]) -> None:
    prefix = _tables.checkpoint_at(checkpoint)
    if prefix is None:
        raise FileNotFoundError(
            f"{checkpoint} is no checkpoint. Give a prefix such as run/ckpt-3, or its folder."
        )
    if gfile.exists(path) and (not gfile.isdir(path) or gfile.listdir(path)):
        raise FileExistsError(f"{path} is in use. Give a new or empty folder.")
    written = _reshard.reshard(prefix, path, shards, tables)
    _tables.print_tables(_summary.of_checkpoint(written))
    print(f"Wrote {_models.printable(written)}")
