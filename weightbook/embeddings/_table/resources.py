"""TensorFlow's variables and hash tables in host memory, by their bare handles.

No strategy mirrors a bare handle, and no checkpoint or export saves one by itself.
"""

import contextlib
import sys
import uuid
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from weightbook import kernels

HOST = "/device:CPU:0"


@contextlib.contextmanager
def at_once() -> Iterator[None]:
    """Runs ops on the host, and now, even while a function is being traced."""
    with tf.init_scope(), tf.device(HOST):
        yield


class _Resource(tf.saved_model.experimental.TrackableResource):
    """The underscored methods are the ones that a subclass must override."""

    def __init__(self) -> None:
        with at_once():
            super().__init__(HOST)
            self.shared_name = f"weightbook_{uuid.uuid4().hex}"
            self.handle = self.resource_handle

    def _destroy_resource(self) -> Any:
        # Not in a loaded model, whose signatures may outlive it.
        if not sys.is_finalizing() and tf.executing_eagerly():
            tf.raw_ops.DestroyResourceOp(resource=self.resource_handle)


class Map(_Resource):
    """From int64 keys. TensorFlow's other table reserves two keys, and slows on regular ones."""

    def __init__(self, dtype: tf.DType, default: Any) -> None:
        self._dtype, self._default = dtype, default
        super().__init__()

    def _create_resource(self) -> tf.Tensor:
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


class Counter(_Resource):
    def __init__(self) -> None:
        super().__init__()
        with at_once():
            self.assign(0)

    def _create_resource(self) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=self.shared_name)

    def read(self) -> tf.Tensor:
        value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=tf.int64)
        value.set_shape([])
        return value

    def assign(self, value: Any) -> None:
        tf.raw_ops.AssignVariableOp(
            resource=self.handle, value=tf.convert_to_tensor(value, "int64")
        )


class Column(_Resource, kernels.BareVariable):
    """An array with room for more rows. `fill` is the value of a row that nobody has set."""

    def __init__(self, dtype: Any, row_shape: tuple[int, ...] = (), fill: Any = 0) -> None:
        self.dtype, self.shape = tf.as_dtype(dtype), tf.TensorShape([None, *row_shape])
        self.fill: Any = b"" if self.dtype == tf.string else fill
        super().__init__()
        with at_once():
            self.create(1)

    def _create_resource(self) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(
            dtype=self.dtype, shape=self.shape, shared_name=self.shared_name
        )

    def capacity(self) -> tf.Tensor:
        return tf.raw_ops.VariableShape(input=self.handle, out_type=tf.int64)[0]

    def blank(self, count: Any) -> tf.Tensor:
        return tf.fill([count, *self.shape[1:]], tf.constant(self.fill, self.dtype))

    def write(self, rows: tf.Tensor, values: Any) -> Any:
        return tf.raw_ops.ResourceScatterUpdate(resource=self.handle, indices=rows, updates=values)

    def view(self) -> tf.Tensor:
        """The whole array, not copied. While it is held, the next write copies it."""
        tf.raw_ops.DisableCopyOnRead(resource=self.handle)
        values = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        values.set_shape(self.shape)
        return values

    def create(self, capacity: Any) -> None:
        """The room is left untouched, so it takes no memory until it is used."""
        shape = [tf.cast(capacity, tf.int32), *self.shape[1:]]
        room = tf.raw_ops.Empty(shape=shape, dtype=self.dtype)
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=room)

    def allocate(self, capacity: Any) -> None:
        """Drops the rows, for new room."""
        tf.raw_ops.DisableCopyOnRead(resource=self.handle)  # Or assigning would copy, and touch it.
        self.create(capacity)

    def grow(self, capacity: tf.Tensor, used: tf.Tensor) -> Any:
        kept = self.view()[:used]
        self.allocate(capacity)
        return self.write(tf.range(used), kept)
