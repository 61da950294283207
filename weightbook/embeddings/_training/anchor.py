"""The variable that stands for a table among a model's weights.

Its gradient is `IndexedSlices` of the rows' gradients by key, so that tapes, loss scaling and
a user's own clipping carry them. Its NumPy value is the table, so that `get_weights` does too.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import distribute
from weightbook._compat import tf_checkpoints, tf_functions
from weightbook.embeddings._storage import keras_files as _arrays
from weightbook.embeddings._storage import transfer as _transfer
from weightbook.embeddings._table.resources import HOST, at_once
from weightbook.embeddings._table.table import Table

# The branch of a tf.cond that did not run gives zeros at index 0, which must not be the key 0.
_SCRAMBLE = 0x5DEECE66D1B54A33


class Anchor(distribute.StandIn, tf_checkpoints.NeverRestored, keras.Variable):
    @property
    def table(self) -> Table:
        return self.state.table

    @property
    def shape(self) -> tf.TensorShape:
        return _OrAnyVector(super().shape)

    @property
    def overwrite_with_gradient(self) -> bool:
        """Every Keras optimizer asks this before it changes anything."""
        raise ValueError(
            f"{self.table.name} is a DynamicEmbedding, which a plain optimizer cannot train. Wrap "
            "the optimizer in weightbook.embeddings.DynamicEmbeddingOptimizer."
        )

    def numpy(self) -> np.ndarray:
        with at_once():
            return _arrays.to_bytes(self.table)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> tf.Tensor:
        """A penalty on all trainable variables must not make the gradient dense."""
        return tf.stop_gradient(super().__tf_tensor__(dtype, name))

    def assign(self, value: Any) -> Any:
        if len(np.shape(value)) != 1:
            return super().assign(value)
        with at_once():
            _transfer.set_rows(self.table, _arrays.from_bytes(np.asarray(value), self.table.name))
        return value

    def linked(self, rows: tf.Tensor, keys: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """`rows`, with their gradient going to this variable."""
        table = self.table

        @tf.custom_gradient
        def link(anchor: tf.Tensor, rows: tf.Tensor) -> Any:
            def backward(gradient: Any) -> Any:
                is_spelled = ids.dtype == tf.string and not tf_functions.is_saving()
                with tf.device(HOST):
                    noted = [table.spellings.insert(keys, ids)] if is_spelled else []
                with tf.control_dependencies(noted):
                    indices, shape = keys ^ _SCRAMBLE, tf.constant([1, rows.shape[1]])
                return tf.IndexedSlices(tf.convert_to_tensor(gradient), indices, shape), None

            return tf.identity(rows), backward

        return link(tf.convert_to_tensor(self.value), tf.stop_gradient(rows))

    def row_gradients(self, gradient: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """The keys that a gradient of this variable is for, and its row for each."""
        if not isinstance(gradient, tf.IndexedSlices):
            raise ValueError(
                f"The gradient of {self.table.name} has been made dense, which loses its keys. "
                "Look keys up outside tf.while_loop, and change only the `values` of its "
                "IndexedSlices."
            )
        indices, values = tf.cast(gradient.indices, tf.int64), gradient.values

        def without_fillers() -> list[tf.Tensor]:
            real = (indices != 0) | tf.reduce_any(values != 0, 1)
            return [indices[real], values[real]]

        found = tf.cond(tf.reduce_any(indices == 0), without_fillers, lambda: [indices, values])
        return found[0] ^ _SCRAMBLE, tf.ensure_shape(found[1], [None, self.table.options.width])


class _OrAnyVector(tf.TensorShape):
    """Lets `set_weights`, which compares shapes, pass on a table's bytes."""

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) or (isinstance(other, tuple) and len(other) == 1)

    def __ne__(self, other: Any) -> bool:
        return not self == other

    __hash__ = tf.TensorShape.__hash__
