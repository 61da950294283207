"""What fills a table in a loaded SavedModel, with stock ops alone."""

import pathlib
from typing import Any

import tensorflow as tf

from weightbook._compat import tf_checkpoints
from weightbook.embeddings._storage.checkpoints import shard_files as _shards
from weightbook.embeddings._storage.schema import ROWS
from weightbook.embeddings._table.resources import Counter, at_once
from weightbook.embeddings._table.table import Table

POINTER = "weightbook.served/"
_LANDMARK = pathlib.Path(__file__).parent.parent / "dynamic_tables.txt"


class Served(Counter, tf_checkpoints.ExportsMore):
    """A resource whose initializer reads the shards' files, as a vocabulary's would.

    So the rows are stored once, by their owners. An initializer is told the path of no file but
    an asset's, and finds the variables from there.
    """

    def __init__(self, table: Table) -> None:
        super().__init__()
        self.table = table
        self.pointer = POINTER + self.shared_name  # The tensor that gives the shards' names.
        with at_once():
            self._landmark = tf.saved_model.Asset(str(_LANDMARK))

    def exported(self) -> dict[str, Any]:
        rows = self.table.rows
        resources = {"index": rows.index, "values": rows.columns["values"]}
        return resources | {"whole": self.table.whole, "landmark": self._landmark}

    def _initialize(self) -> Any:
        table, shards = self.table, self.table.partition.shards
        index, values = table.rows.index, table.rows.columns["values"]
        prefix = tf.strings.regex_replace(
            self._landmark.asset_path, r"assets[/\\]+[^/\\]+$", "variables/variables"
        )

        def read(name: Any, dtype: tf.DType, shape: Any) -> tf.Tensor:
            (tensor,) = tf.raw_ops.RestoreV2(
                prefix=prefix, tensor_names=[name], shape_and_slices=[""], dtypes=[dtype]
            )
            return tf.ensure_shape(tensor, shape)

        path = read(self.pointer, tf.string, [])
        names = [path + f"{_shards.shard_name('', s, shards)}/{ROWS}/" for s in range(shards)]
        sizes = [read(name + "sizes", tf.int64, [None]) for name in names]
        chunks = tf.concat(
            [n + tf.as_string(tf.range(tf.size(s))) for n, s in zip(names, sizes, strict=True)], 0
        )

        def load(i: tf.Tensor, start: tf.Tensor) -> list[tf.Tensor]:
            keys = read(chunks[i] + "/keys", tf.int64, [None])
            end = start + tf.size(keys, tf.int64)
            values.write(
                tf.range(start, end), read(chunks[i] + "/values", values.dtype, values.shape)
            )
            index.insert(keys, tf.range(start, end))
            return [i + 1, end]

        values.create(tf.reduce_sum(tf.concat(sizes, 0)) + 1)
        starts = [tf.constant(0), tf.constant(0, tf.int64)]
        tf.while_loop(lambda i, _: i < tf.size(chunks), load, starts, parallel_iterations=1)
        table.whole.assign(1)
