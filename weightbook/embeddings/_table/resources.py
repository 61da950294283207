"""The hash tables and variables that a table is made of, all in host memory.

They are used through their resource handles, without a `tf.Variable`. That way no distribution
strategy mirrors them, and no checkpoint or export saves them by itself.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from weightbook import kernels
from weightbook._compat import tf_resources

HOST = "/device:CPU:0"


@contextlib.contextmanager
def eagerly_on_host() -> Iterator[None]:
    """Runs ops on the CPU right away, even while a function is being traced."""
    with tf.init_scope(), tf.device(HOST):
        yield


class _HostResource(tf_resources.Resource):
    def __init__(self) -> None:
        with eagerly_on_host():
            super().__init__(HOST)


class HashTable(_HostResource):
    """Maps int64 keys to scalars. A key that it does not hold gives `default`.

    This is TensorFlow's `MutableHashTable`. Its `DenseHashTable` reserves two keys for itself,
    and is slow on evenly spaced ones.
    """

    def __init__(self, dtype: tf.DType, default: Any) -> None:
        self._dtype, self._default = dtype, default
        super().__init__()

    def create_handle(self) -> tf.Tensor:
        return tf.raw_ops.MutableHashTableV2(
            key_dtype=tf.int64, value_dtype=self._dtype, shared_name=self.shared_name
        )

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


class Scalar(_HostResource):
    """One int64, which starts at 0."""

    def __init__(self) -> None:
        super().__init__()
        with eagerly_on_host():
            self.assign(0)

    def create_handle(self) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=self.shared_name)

    def read(self) -> tf.Tensor:
        value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=tf.int64)
        value.set_shape([])
        return value

    def assign(self, value: Any) -> None:
        value = tf.convert_to_tensor(value, tf.int64)
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)


class Column(_HostResource, kernels.BareVariable):
    """An array with an entry of `row_shape` for each key, and spare capacity at its end.

    Attributes:
        default: The value that a new key gets, unless it is given another.
    """

    def __init__(self, dtype: Any, row_shape: tuple[int, ...] = (), default: Any = 0) -> None:
        self.dtype, self.shape = tf.as_dtype(dtype), tf.TensorShape([None, *row_shape])
        self.default: Any = b"" if self.dtype == tf.string else default
        super().__init__()
        with eagerly_on_host():
            self.allocate(1)

    def create_handle(self) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(
            dtype=self.dtype, shape=self.shape, shared_name=self.shared_name
        )

    def capacity(self) -> tf.Tensor:
        return tf.raw_ops.VariableShape(input=self.handle, out_type=tf.int64)[0]

    def default_rows(self, count: Any) -> tf.Tensor:
        return tf.fill([count, *self.shape[1:]], tf.constant(self.default, self.dtype))

    def write(self, rows: tf.Tensor, values: Any) -> Any:
        return tf.raw_ops.ResourceScatterUpdate(resource=self.handle, indices=rows, updates=values)

    def view(self) -> tf.Tensor:
        """The whole array, without a copy. Drop it soon: while it is held, a write copies it."""
        tf.raw_ops.DisableCopyOnRead(resource=self.handle)
        values = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        values.set_shape(self.shape)
        return values

    def allocate(self, capacity: Any) -> None:
        """Creates the array. It is left uninitialized, so it takes no memory until it is used."""
        shape = [tf.cast(capacity, tf.int32), *self.shape[1:]]
        array = tf.raw_ops.Empty(shape=shape, dtype=self.dtype)
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=array)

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
