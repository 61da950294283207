"""Tables that the kernels read in place, because converting them to tensors would copy them."""

from typing import Any

import tensorflow as tf


def row_count(table: Any) -> tf.Tensor:
    """The number of rows in a tensor, or in a variable that may grow, as int64."""
    if table.shape[0] is not None:
        return tf.constant(table.shape[0], tf.int64)
    if isinstance(table, tf.Variable):  # tf.shape would copy it.
        return tf.raw_ops.VariableShape(input=table.handle, out_type=tf.int64)[0]
    return tf.shape(table, tf.int64)[0]
