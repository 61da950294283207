"""The small variable that stands for a table among a model's weights."""

import functools
import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._compat import tf_functions, tf_gradients, tf_restore
from weightbook.distribute._cluster.external_state import StandIn
from weightbook.distribute._cluster.world import World
from weightbook.embeddings._storage import checks, keras_files, matching, transfer
from weightbook.embeddings._table.host import HOST
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.table import Table

# A gradient's indices are the keys, XORed with this arbitrary number. The branch of a tf.cond that
# did not run gives a gradient of zeros at index 0, which must not add the common key 0 to a table.
KEY_MASK = 0x5DEECE66D1B54A33

# By the ids of their tables. A registered gradient is never freed, so it must not hold them itself.
_recent_texts: weakref.WeakValueDictionary[int | None, Any] = weakref.WeakValueDictionary()


class TableVariable(StandIn, tf_restore.NeverRestored, keras.Variable):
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
        if tf_functions.is_saving():  # A loaded model would keep its table for this gradient.
            return rows
        name = _gradient_name(self.table.id if ids.dtype == tf.string else None)
        inputs = [tf.stop_gradient(rows), tf.convert_to_tensor(self.value), keys]
        if ids.dtype == tf.string:
            _recent_texts[self.table.id] = self.table.recent_texts
            inputs.append(ids)
        return tf_gradients.first_with_gradient(inputs, name)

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

    def share_keys(self, workers: World, gradient: Any) -> None:
        if self.table.partition.is_split:
            raise ValueError(
                f"{self.table.name} was created in a strategy's scope, and so is spread over the "
                "workers. Create it outside, so that each of Horovod's ranks has a copy."
            )
        gradient = self.check_gradient(gradient)
        if self.table.key_dtype == "string":
            # Only this worker has looked these keys up, and so knows their strings.
            texts, everyone = self.table.recent_texts, Partition(workers, workers.workers)
            with tf.device(HOST):
                keys = tf.unique(tf.cast(gradient.indices, tf.int64) ^ KEY_MASK).y
                all_texts = everyone.all_gather(texts.lookup(keys))
                texts.insert(everyone.all_gather(keys), all_texts)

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
        return keras_files.to_bytes(self.table, with_slots=False)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def assign(self, value: Any) -> Any:
        if len(np.shape(value)) != 1:
            return super().assign(value)
        checks.check_eager("set_weights")
        stored = keras_files.from_bytes(np.asarray(value), f"The array for {self.table.name}")
        table = matching.target_of(stored.header.name, stored.source, self.table)
        transfer.replace_rows(table, stored)
        return value

    @property
    def shape(self) -> tf.TensorShape:
        return _ShapeOrAnyVector(super().shape)


@functools.cache
def _gradient_name(id_of_strings: int | None) -> str:
    """Registers the gradient of a lookup, for all tables of integers or for one of strings."""

    @tf.RegisterGradient(name := f"WeightbookRows{id_of_strings}")
    def backward(op: Any, gradient: Any, *unused: Any) -> list[Any]:
        if op is None:  # An export is tracing this.
            return [None] * (1 + len(unused))
        (_, variable, keys, *ids), texts = op.inputs, _recent_texts.get(id_of_strings)
        with tf.device(HOST):
            inserts = [] if texts is None else [texts.insert(keys, *ids)]
        with tf.control_dependencies(inserts):
            indices, shape = keys ^ KEY_MASK, tf.constant(variable.shape.as_list())
        sparse = tf.IndexedSlices(tf.convert_to_tensor(gradient), indices, shape)
        return [None, sparse, None, *(None for _ in ids)]

    return name


class _ShapeOrAnyVector(tf.TensorShape):
    """Also equals the shape of any vector, so that `set_weights` accepts a table's bytes."""

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) or (isinstance(other, tuple) and len(other) == 1)

    def __ne__(self, other: Any) -> bool:
        return not self == other

    __hash__ = tf.TensorShape.__hash__
