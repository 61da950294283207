"""Fills a table's frozen copy when a SavedModel is loaded, with stock ops alone."""

import pathlib
from typing import Any

import tensorflow as tf

from weightbook._base import tensor_files
from weightbook._compat import tf_checkpoints
from weightbook.embeddings._storage.checkpoints import shard_files
from weightbook.embeddings._table import frozen
from weightbook.embeddings._table.host import eagerly_on_host
from weightbook.embeddings._table.table import ROWS, Table

# The graph is traced before TensorFlow decides on a table's path in the checkpoint. So the saver
# stores that path in a tensor, whose name starts with this, and the graph reads it from there.
PATH_TENSOR_PREFIX = "weightbook.served/"
# An initializer is told the path of no file except an asset. This asset exists only so that the
# initializer can find the variables folder from it.
_ASSET = pathlib.Path(__file__).parent.parent / "dynamic_tables.txt"


class TableLoader(frozen.Shelf, tf_checkpoints.Trackable):
    """A resource whose initializer reads a table's shards, as a vocabulary's reads its file.

    The shards are those in the SavedModel's own checkpoint, so the rows are stored only once, and
    each is written by the worker that owns it. The resource itself stays empty: TensorFlow runs
    initializers only for resources.

    Attributes:
        path_tensor: The name of the tensor that holds the table's path in the checkpoint.
    """

    def __init__(self, table: Table) -> None:
        super().__init__()
        self.table = table
        self.path_tensor = PATH_TENSOR_PREFIX + self.shared_name
        with eagerly_on_host():
            self._asset = tf.saved_model.Asset(str(_ASSET))

    def saved_model_children(self) -> dict[str, Any]:
        return {"shelf": frozen.shelf(), "landmark": self._asset}

    def initialize(self) -> Any:
        table, shards = self.table, self.table.partition.shards
        prefix = tf.strings.regex_replace(
            self._asset.asset_path, r"assets[/\\]+[^/\\]+$", "variables/variables"
        )

        def read(name: Any, dtype: Any, shape: Any) -> tf.Tensor:
            return tf.ensure_shape(tensor_files.load_tensor(prefix, name, dtype), shape)

        path = read(self.path_tensor, tf.string, [])
        names = [path + f"{shard_files.shard_name('', s, shards)}/{ROWS}/" for s in range(shards)]
        sizes = [read(name + "sizes", tf.int64, [None]) for name in names]
        chunk_names = tf.concat(
            [n + tf.as_string(tf.range(tf.size(s))) for n, s in zip(names, sizes, strict=True)], 0
        )
        sizes = tf.cast(tf.concat(sizes, 0), tf.int32)
        ends = tf.cumsum(sizes)

        def column(name: str, dtype: Any, *row_shape: int) -> tf.Tensor:
            def load_chunk(i: tf.Tensor, whole: tf.Tensor) -> list[tf.Tensor]:
                chunk = read(chunk_names[i] + f"/{name}", dtype, [None, *row_shape])
                rows = tf.range(ends[i] - sizes[i], ends[i])
                return [i + 1, tf.raw_ops.InplaceUpdate(x=whole, i=rows, v=chunk)]

            shape = [tf.reduce_sum(sizes) + 1, *row_shape]
            if dtype == "bfloat16":  # The op lacks this type.
                whole = tf.bitcast(tf.raw_ops.Empty(shape=shape, dtype=tf.half, init=True), dtype)
            else:
                whole = tf.raw_ops.Empty(shape=shape, dtype=dtype, init=True)
            # One iteration at a time, so that only one chunk is in memory besides the table.
            return tf.while_loop(
                lambda i, _: i < tf.size(sizes), load_chunk, [0, whole], parallel_iterations=1
            )[1]

        keys = column("keys", "int64")
        ids = column("texts", "string") if table.key_dtype == "string" else keys
        values = column("values", table.options.row_dtype, table.options.width)
        return frozen.put_on_shelf(table, keys, values, ids)
