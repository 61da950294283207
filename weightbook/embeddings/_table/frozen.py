"""The copy of a dynamic table that an exported model reads, with stock ops.

A loaded model keeps its tables on one shelf: a hash table from each table's id to its tensors. The
shelf of the process that trains stays empty, and so tells a graph in which of the two it runs.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from weightbook._compat import tf_resources
from weightbook.embeddings._table import retrieval
from weightbook.embeddings._table.host import HOST, eagerly_on_host
from weightbook.embeddings._table.initial_rows import Initial
from weightbook.embeddings._table.table import Table


class Shelf(tf_resources.Resource):
    """A hash table from int64 to tuples of tensors."""

    def __init__(self) -> None:
        with eagerly_on_host():
            super().__init__(HOST)

    def create_handle(self) -> tf.Tensor:
        types = {"key_dtype": tf.int64, "value_dtype": tf.variant}
        if tf.executing_eagerly() or tf.inside_function():
            # For Python's loader. It is freed with the last function that holds its handle.
            return tf.raw_ops.AnonymousMutableHashTable(**types)
        return tf.raw_ops.MutableHashTableV2(shared_name=self.shared_name, **types)


shelf = functools.cache(Shelf)


def read_shelf() -> list[tf.Tensor]:
    """The ids of the tables on it, and their tuples."""
    export = tf.raw_ops.LookupTableExportV2
    return list(export(table_handle=shelf().handle, Tkeys=tf.int64, Tvalues=tf.variant))


class Contents(NamedTuple):
    """A frozen table. Its rows have a spare one at the end, so that a search can read something.

    Attributes:
        keys: Sorted. An empty table has the spare key alone.
        places: The row of each of those.
        ids: What `top_k` returns for each row: its key or its string.
        salt: That of the initial rows.
    """

    keys: tf.Tensor
    places: tf.Tensor
    values: tf.Tensor
    ids: tf.Tensor
    salt: tf.Tensor


def put_on_shelf(table: Table, keys: tf.Tensor, values: tf.Tensor, ids: tf.Tensor) -> Any:
    """Takes the table's columns, in any order, each with a spare entry at its end."""
    places = tf.argsort(keys[: tf.maximum(tf.size(keys) - 1, 1)])
    contents = Contents(tf.gather(keys, places), places, values, ids, table.initial.salt)
    value = tf.raw_ops.OptionalFromValue(components=list(map(tf.convert_to_tensor, contents)))
    return tf.raw_ops.LookupTableInsertV2(
        table_handle=shelf().handle, keys=np.int64(table.id), values=value
    )


class FrozenRows(retrieval.SortedRows):
    """One table of those that `read_shelf` gave."""

    def __init__(self, ids: tf.Tensor, tuples: tf.Tensor, own_id: Any, *layout: Any) -> None:
        row_dtype, key_dtype, self._initial = layout
        self._contents = contents = Contents(
            *tf.raw_ops.OptionalGetValue(
                optional=tf.gather(tuples, tf.argmax(tf.cast(ids == own_id, tf.int32))),
                output_types=[tf.int64, tf.int32, row_dtype, key_dtype, tf.int64],
                output_shapes=[[None], [None], [None, self._initial.width], [None], []],
            )
        )
        super().__init__(contents.keys, tf.size(contents.ids) - 1)

    def read(self, places: Any) -> tuple[tf.Tensor, Any]:
        return tf.cast(retrieval.at(self._contents.values, places), self._initial.dtype), None

    def ids_at(self, places: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._contents.ids, places)

    def look_up(self, keys: tf.Tensor) -> tf.Tensor:
        places, is_found = self.find(keys)
        rows, _ = self.read(tf.gather(self._contents.places, places))
        is_found &= self.size > 0
        return retrieval.or_initial(rows, is_found, keys, self._initial, self._contents.salt)

    def count(self) -> tf.Tensor:
        return tf.cast(self.size, tf.int64)


def read(
    method: Callable[..., Any], tables: list[Table], ids: tf.Tensor, tuples: tf.Tensor, *inputs: Any
) -> list[tf.Tensor]:
    """Calls a method of `FrozenRows` for each table, with an equal share of the inputs.

    `ids` and `tuples` are what `read_shelf` gave. The results of all the calls are in one list.
    """
    results, share = [], len(inputs) // len(tables)
    for i, table in enumerate(tables):
        layout = table.options.row_dtype, table.key_dtype or "int64", table.initial.with_seed(0)
        own_id, own_inputs = tf.constant(table.id, tf.int64), inputs[i * share : (i + 1) * share]
        results.append(_traced(method, *layout)(ids, tuples, own_id, *own_inputs))
    return tf.nest.flatten(results)


@functools.lru_cache(maxsize=128)
def _traced(method: Callable[..., Any], row_dtype: str, key_dtype: str, initial: Initial) -> Any:
    """Tables that are alike share a graph."""

    def call(ids: tf.Tensor, tuples: tf.Tensor, own_id: tf.Tensor, *arguments: Any) -> Any:
        return method(FrozenRows(ids, tuples, own_id, row_dtype, key_dtype, initial), *arguments)

    return tf.function(call, autograph=False, reduce_retracing=True)
