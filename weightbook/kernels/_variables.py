"""Tables that the kernels read in place, because converting them to tensors would copy them."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


class BareVariable:
    """The base class of a variable's resource that has no `tf.Variable` around it.

    Strategies and exporters look for each `tf.Variable`, and so leave such a resource alone.
    """

    handle: tf.Tensor
    dtype: tf.DType
    shape: tf.TensorShape

    def sparse_read(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        """Reads some rows. `tf.gather` calls this method."""
        rows = tf.raw_ops.ResourceGather(resource=self.handle, indices=indices, dtype=self.dtype)
        rows.set_shape(indices.shape.concatenate(self.shape[1:]))
        return rows


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable | BareVariable)


def device_of(operands: Sequence[Any]) -> str:
    """The device of the first variable among these. It is "" if there is none, or it is unknown."""
    return next((x.handle.device for x in operands if is_variable(x)), "")


def row_count(table: Any) -> tf.Tensor:
    """The number of rows in a tensor, or in a variable that may grow, as int64."""
    if table.shape[0] is not None:
        return tf.constant(table.shape[0], tf.int64)
    if is_variable(table):  # tf.shape would copy it.
        return tf.raw_ops.VariableShape(input=table.handle, out_type=tf.int64)[0]
    return tf.shape(table, tf.int64)[0]
