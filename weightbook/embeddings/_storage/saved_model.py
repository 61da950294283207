"""Fills a table when a SavedModel is loaded, with stock ops alone."""

import pathlib
from typing import Any

import tensorflow as tf

from weightbook._base import tensor_files
from weightbook._compat import tf_checkpoints
from weightbook.embeddings._storage.checkpoints import shard_files
from weightbook.embeddings._table.resources import Column, Owner, eagerly_on_host
from weightbook.embeddings._table.table import ROWS, Table

# The graph is traced before TensorFlow decides on a table's path in the checkpoint. So the saver
# stores that path in a tensor, whose name starts with this, and the graph reads it from there.
PATH_TENSOR_PREFIX = "weightbook.served/"
# An initializer is told the path of no file except an asset. This asset exists only so that the
# initializer can find the variables folder from it.
_ASSET = pathlib.Path(__file__).parent.parent / "dynamic_tables.txt"


class TableLoader(Owner, tf_checkpoints.Trackable):
    """A resource whose initializer reads a table's shards, as a vocabulary's reads its file.

    The shards are those in the SavedModel's own checkpoint, so the rows are stored only once, and
    each is written by the worker that owns it. The value of the scalar is not used: TensorFlow
    runs initializers only for resources.

    Attributes:
        path_tensor: The name of the tensor that holds the table's path in the checkpoint.
    """

    def __init__(self, table: Table) -> None:
        super().__init__(tf.raw_ops.VarHandleOp, dtype=tf.int64, shape=[])
        self.table = table
        self.path_tensor = PATH_TENSOR_PREFIX + self.shared_name
        with eagerly_on_host():
            self._asset = tf.saved_model.Asset(str(_ASSET))

    def saved_model_children(self) -> dict[str, Any]:
        table, lock = self.table, self.table.lock
        resources = {"index": table.rows.index, "whole": table.holds_all_shards, **self._columns()}
        resources |= {"mutex": lock.mutex, "version": lock.version}
        return {name: each.owner for name, each in resources.items()} | {"landmark": self._asset}

    def _columns(self) -> dict[str, Column]:
        """The rows, and the ids that `top_k` returns."""
        columns = self.table.rows.columns
        return {
            name: columns[name] for name in ("values", "texts" if "texts" in columns else "keys")
        }

    def initialize(self) -> Any:
        table, shards = self.table, self.table.partition.shards
        index, columns = table.rows.index, self._columns()
        prefix = tf.strings.regex_replace(
            self._asset.asset_path, r"assets[/\\]+[^/\\]+$", "variables/variables"
        )

        def read(name: Any, dtype: tf.DType, shape: Any) -> tf.Tensor:
            return tf.ensure_shape(tensor_files.load_tensor(prefix, name, dtype), shape)

        path = read(self.path_tensor, tf.string, [])
        names = [path + f"{shard_files.shard_name('', s, shards)}/{ROWS}/" for s in range(shards)]
        sizes = [read(name + "sizes", tf.int64, [None]) for name in names]
        chunk_names = tf.concat(
            [n + tf.as_string(tf.range(tf.size(s))) for n, s in zip(names, sizes, strict=True)], 0
        )

        def load_chunk(i: tf.Tensor, start: tf.Tensor) -> list[tf.Tensor]:
            keys = read(chunk_names[i] + "/keys", tf.int64, [None])
            end = start + tf.size(keys, tf.int64)
            rows = tf.range(start, end)
            for name, column in columns.items():
                column.write(rows, read(chunk_names[i] + f"/{name}", column.dtype, column.shape))
            index.insert(keys, rows)
            return [i + 1, end]

        # One row to spare, because a lookup of an unknown key reads row 0 even of an empty table.
        for column in columns.values():
            column.allocate(tf.reduce_sum(tf.concat(sizes, 0)) + 1)
        tf.while_loop(
            lambda i, _: i < tf.size(chunk_names),
            load_chunk,
            [tf.constant(0), tf.constant(0, tf.int64)],
            parallel_iterations=1,  # So that only one chunk is in memory besides the table.
        )
        table.lock.version.assign(0)
        table.holds_all_shards.assign(1)
