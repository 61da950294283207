"""The hash tables and variables that a table is made of, all in host memory.

They are used through their resource handles, without a `tf.Variable`. That way no distribution
strategy mirrors them, and no checkpoint or export saves them by itself.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from weightbook._compat import tf_resources
from weightbook.embeddings._table.tracing import Traceable

HOST = "/device:CPU:0"


@contextlib.contextmanager
def eagerly_on_host() -> Iterator[None]:
    """Runs ops on the CPU right away, even while a function is being traced."""
    with tf.init_scope(), tf.device(HOST):
        yield


class Owner(tf_resources.Resource):
    """Creates a resource with this op, frees it, and stands for it in a SavedModel."""

    def __init__(self, op: Callable[..., tf.Tensor], **attributes: Any) -> None:
        self._op = functools.partial(op, **attributes)
        with eagerly_on_host():
            super().__init__(HOST)

    def create_handle(self) -> tf.Tensor:
        return self._op(shared_name=self.shared_name)


class Resource(Traceable):
    """A handle, and the ops that take it."""

    traced_fields: tuple[str, ...] = ("handle",)

    def __init__(self, op: Callable[..., tf.Tensor], **attributes: Any) -> None:
        self.owner = Owner(op, **attributes)
        self.handle = self.owner.handle


class HashTable(Resource):
    """Maps int64 keys to scalars. A key that it does not hold gives `default`.

    This is TensorFlow's `MutableHashTable`. Its `DenseHashTable` reserves two keys for itself,
    and is slow on evenly spaced ones.
    """

    traced_fields = "handle", "_dtype", "_default"

    def __init__(self, dtype: tf.DType, default: Any) -> None:
        super().__init__(tf.raw_ops.MutableHashTableV2, key_dtype=tf.int64, value_dtype=dtype)
        self._dtype, self._default = dtype, default

    def keys(self) -> tf.Tensor:
        export = tf.raw_ops.LookupTableExportV2
        keys = export(table_handle=self.handle, Tkeys=tf.int64, Tvalues=self._dtype).keys
        keys.set_shape([None])
        return keys

    def size(self) -> tf.Tensor:
        return tf.raw_ops.LookupTableSizeV2(table_handle=self.handle)

    def find(self, keys: tf.Tensor) -> tf.Tensor:
        default = tf.constant(self._default, self._dtype)
        found = tf.raw_ops.LookupTableFindV2(
            table_handle=self.handle, keys=keys, default_value=default
        )
        found.set_shape(keys.shape)
        return found

    def insert(self, keys: tf.Tensor, values: tf.Tensor) -> Any:
        return tf.raw_ops.LookupTableInsertV2(table_handle=self.handle, keys=keys, values=values)

    def remove(self, keys: tf.Tensor) -> None:
        tf.raw_ops.LookupTableRemoveV2(table_handle=self.handle, keys=keys)

    def clear(self) -> None:
        keys, values = tf.zeros([0], tf.int64), tf.zeros([0], self._dtype)
        tf.raw_ops.LookupTableImportV2(table_handle=self.handle, keys=keys, values=values)


class Scalar(Resource):
    """One int64, which starts at 0."""

    def __init__(self) -> None:
        super().__init__(tf.raw_ops.VarHandleOp, dtype=tf.int64, shape=[])
        with eagerly_on_host():
            self.assign(0)

    def read(self) -> tf.Tensor:
        value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=tf.int64)
        value.set_shape([])
        return value

    def assign(self, value: Any) -> Any:
        value = tf.convert_to_tensor(value, tf.int64)
        return tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)


class Column(Resource):
    """An array with an entry of `row_shape` for each key, and spare capacity at its end.

    Attributes:
        default: The value that a new key gets, unless it is given another.
    """

    traced_fields = "handle", "dtype", "row_shape", "default"

    def __init__(self, dtype: Any, row_shape: tuple[int, ...] = (), default: Any = 0) -> None:
        self.dtype, self.row_shape = tf.as_dtype(dtype), row_shape
        self.default: Any = b"" if self.dtype == tf.string else default
        super().__init__(tf.raw_ops.VarHandleOp, dtype=self.dtype, shape=self.shape)
        with eagerly_on_host():
            self.allocate(1)

    @property
    def shape(self) -> tf.TensorShape:
        return tf.TensorShape([None, *self.row_shape])

    def capacity(self) -> tf.Tensor:
        return tf.raw_ops.VariableShape(input=self.handle, out_type=tf.int64)[0]

    def default_rows(self, count: Any) -> tf.Tensor:
        return tf.fill([count, *self.row_shape], tf.constant(self.default, self.dtype))

    def read(self, rows: tf.Tensor) -> tf.Tensor:
        values = tf.raw_ops.ResourceGather(resource=self.handle, indices=rows, dtype=self.dtype)
        values.set_shape(rows.shape.concatenate(self.row_shape))
        return values

    def write(self, rows: tf.Tensor, values: Any) -> Any:
        return tf.raw_ops.ResourceScatterUpdate(resource=self.handle, indices=rows, updates=values)

    def view(self) -> tf.Tensor:
        """The whole array, without a copy. Drop it soon: while it is held, a write copies it."""
        tf.raw_ops.DisableCopyOnRead(resource=self.handle)
        values = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        values.set_shape(self.shape)
        return values

    def assign(self, array: tf.Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=array)

    def allocate(self, capacity: Any) -> None:
        """Creates the array. It is left uninitialized, so it takes no memory until it is used."""
        shape = [tf.cast(capacity, tf.int32), *self.row_shape]
        if self.dtype == tf.bfloat16:  # The op lacks this type.
            self.assign(tf.bitcast(tf.raw_ops.Empty(shape=shape, dtype=tf.float16), self.dtype))
        else:
            self.assign(tf.raw_ops.Empty(shape=shape, dtype=self.dtype))

    def reallocate(self, capacity: Any) -> None:
        """Replaces the array by an uninitialized one."""
        # Without this, the assignment would copy the new array, and so use all of its memory.
        tf.raw_ops.DisableCopyOnRead(resource=self.handle)
        self.allocate(capacity)

    def grow(self, capacity: tf.Tensor, used: tf.Tensor) -> Any:
        """Moves the first `used` rows into a larger array."""
        kept = self.view()[:used]
        self.reallocate(capacity)
        return self.write(tf.range(used), kept)
