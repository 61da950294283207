"""The small variable that stands for a table among a model's weights."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import distribute
from weightbook._compat import tf_functions, tf_restore
from weightbook.embeddings._storage import checks, copies, keras_files, matching, transfer
from weightbook.embeddings._table.resources import HOST, eagerly_on_host
from weightbook.embeddings._table.table import Table
from weightbook.embeddings._table.tracing import traced_once

# A gradient's indices are the keys, XORed with this arbitrary number. The branch of a tf.cond that
# did not run gives a gradient of zeros at index 0, which must not add the common key 0 to a table.
_KEY_MASK = 0x5DEECE66D1B54A33


class TableVariable(distribute.StandIn, tf_restore.NeverRestored, keras.Variable):
    """A variable of shape [1, width], whose own value is never used.

    Its gradient is an `IndexedSlices` with the gradient of each row that was looked up, indexed by
    key. So tapes, loss scaling and a user's own clipping carry the rows' gradients like any other.

    Its NumPy value is the whole table as bytes, so that `get_weights` and `set_weights` carry it.
    """

    @property
    def table(self) -> Table:
        return self.state.table

    def attach_gradient(self, rows: tf.Tensor, keys: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """Returns `rows`, which were looked up for `ids`, with their gradient going here."""
        table = self.table

        @tf.custom_gradient
        def identity(variable: tf.Tensor, rows: tf.Tensor) -> Any:
            def backward(gradient: Any) -> Any:
                # An export traces gradients too, and `recent_texts` is not part of it.
                keeps_texts = ids.dtype == tf.string and not tf_functions.is_saving()
                with tf.device(HOST):
                    inserts = [table.recent_texts.insert(keys, ids)] if keeps_texts else []
                with tf.control_dependencies(inserts):
                    indices, shape = keys ^ _KEY_MASK, tf.constant([1, rows.shape[1]])
                return tf.IndexedSlices(tf.convert_to_tensor(gradient), indices, shape), None

            return tf.identity(rows), backward

        return identity(tf.convert_to_tensor(self.value), tf.stop_gradient(rows))

    def check_gradient(self, gradient: Any) -> tf.IndexedSlices:
        """Refuses a dense gradient. Returns a sparse one with its static shapes set."""
        if not isinstance(gradient, tf.IndexedSlices):
            raise ValueError(
                f"The gradient of {self.table.name} has been made dense, which loses its keys. "
                "Look keys up outside tf.while_loop, and change only the `values` of its "
                "IndexedSlices."
            )
        gradient.indices.set_shape([None])
        gradient.values.set_shape([None, self.table.options.width])
        return gradient

    def share_keys(self, workers: distribute.World, gradient: Any) -> None:
        if self.table.partition.is_split:
            raise ValueError(
                f"{self.table.name} was created in a strategy's scope, and so is spread over the "
                "workers. Create it outside, so that each of Horovod's ranks has a copy."
            )
        gradient = self.check_gradient(gradient)
        if self.table.key_dtype == "string":
            copies.share_texts(self.table, workers, rows_by_key([gradient])[0][0])

    @property
    def overwrite_with_gradient(self) -> bool:
        """Stops a plain optimizer. Every Keras optimizer reads this before it changes anything."""
        raise ValueError(
            f"{self.table.name} is a DynamicEmbedding, which a plain optimizer cannot train. Wrap "
            "the optimizer in weightbook.embeddings.DynamicEmbeddingOptimizer."
        )

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> tf.Tensor:
        # Otherwise a penalty on all trainable variables would make the gradient dense.
        return tf.stop_gradient(super().__tf_tensor__(dtype, name))

    # The rest is for `get_weights` and `set_weights`.

    def numpy(self) -> np.ndarray:
        checks.check_eager("get_weights")
        with eagerly_on_host():
            return keras_files.to_bytes(self.table)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def assign(self, value: Any) -> Any:
        if len(np.shape(value)) != 1:
            return super().assign(value)
        checks.check_eager("set_weights")
        with eagerly_on_host():
            stored = keras_files.from_bytes(np.asarray(value), self.table.name)
            transfer.replace_rows(matching.target_of(stored, self.table), stored)
        return value

    @property
    def shape(self) -> tf.TensorShape:
        return _ShapeOrAnyVector(super().shape)


def rows_by_key(grads: Sequence[tf.IndexedSlices]) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Takes gradients of these variables apart, into keys and the gradients of their rows."""
    pairs = [(tf.cast(each.indices, tf.int64), each.values) for each in grads]
    is_plain = tf.reduce_all(tf.concat([indices for indices, _ in pairs], 0) != 0)
    pairs = tf.cond(is_plain, lambda: pairs, lambda: [_without_untaken(*pair) for pair in pairs])
    return [(indices ^ _KEY_MASK, values) for indices, values in pairs]


@traced_once
def _without_untaken(indices: tf.Tensor, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    is_real = (indices != 0) | tf.reduce_any(values != 0, 1)
    return indices[is_real], values[is_real]


class _ShapeOrAnyVector(tf.TensorShape):
    """Also equals the shape of any vector, so that `set_weights` accepts a table's bytes."""

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) or (isinstance(other, tuple) and len(other) == 1)

    def __ne__(self, other: Any) -> bool:
        return not self == other

    __hash__ = tf.TensorShape.__hash__
