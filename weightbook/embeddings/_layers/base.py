"""What `DynamicEmbedding` and `ClusteredEmbedding` share: arguments, weights and combiners."""

import functools
from typing import Any

import keras
import tensorflow as tf

from weightbook._base import arguments
from weightbook._compat import call_stack
from weightbook.embeddings._layers import inputs
from weightbook.embeddings._table import hashing, initial_rows

_COMBINERS = None, "sum", "mean", "sqrtn"


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


class BaseEmbedding(keras.Layer):
    """A layer that looks up ids in a batch of any layout. A subclass defines `_lookup`."""

    def __init__(
        self, output_dim: int, combiner: str | None, initializer: Any, key_dtype: Any, **kwargs: Any
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.output_dim = arguments.integer("output_dim", output_dim, 1)
        self.combiner = one_of("combiner", combiner, _COMBINERS)
        self.initializer = keras.initializers.get(initializer)
        self._initial = initial_rows.from_initializer(self.initializer)
        key_dtype = key_dtype.name if isinstance(key_dtype, tf.DType) else key_dtype
        self._key_dtype = one_of("key_dtype", key_dtype, (None, *hashing.KEY_DTYPES))
        one_of("The weights' dtype", self.variable_dtype, ("float32", "float64"))

    @property
    def key_dtype(self) -> str | None:
        """The type of the ids, "int64" or "string". It is None until the first ids decide it."""
        return self._key_dtype

    @property
    def input_dtype(self) -> str:
        return self.key_dtype or "int64"

    def _lookup(self, ids: tf.Tensor) -> tf.Tensor:
        """A matrix with the row of each id of a vector."""
        raise NotImplementedError

    def _accept_dtype(self, dtype: Any) -> str:
        """Raises unless the layer takes ids of this type. Returns their `key_dtype`."""
        key_dtype = inputs.key_dtype_of(dtype, self.name)
        if self.key_dtype not in (None, key_dtype):
            raise ValueError(
                f"{self.name} has {self.key_dtype} keys, and got {key_dtype}. Convert them, or use "
                "a table for each type."
            )
        return key_dtype

    @tf.autograph.experimental.do_not_convert
    def __call__(self, ids: Any, *args: Any, **kwargs: Any) -> Any:
        # Keras would take a list for many inputs, and convert each id by itself.
        if not isinstance(ids, keras.KerasTensor):
            ids = inputs.as_tensor(ids, self.key_dtype)
        return super().__call__(ids, *args, **kwargs)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        if self.combiner and not len(input_shape):
            raise ValueError(f"{self.name} combines along the last axis, and got a single id.")
        return (*(input_shape[:-1] if self.combiner else input_shape), self.output_dim)

    def compute_output_spec(self, ids: keras.KerasTensor, weights: Any = None) -> keras.KerasTensor:
        self._accept_dtype(ids.dtype)
        shape = self.compute_output_shape(ids.shape)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=ids.ragged and len(shape) > 2)

    @tf.autograph.experimental.do_not_convert
    def call(self, ids: Any, weights: Any = None) -> Any:
        """The row of each id, times its weight. A combiner joins the rows along the last axis.

        Args:
            ids: Integers or strings in a dense, ragged or sparse tensor.
            weights: A number for each id, in a tensor of the same kind and shape.
        """
        values = inputs.values_of(ids)
        if values.dtype.is_floating and call_stack.keras_is_guessing_input_types():
            values = inputs.from_floats(values, self.key_dtype, self.name)
        else:
            self._accept_dtype(values.dtype)
        if ids.shape.rank is not None:
            self.compute_output_shape(ids.shape)  # Refuses a single id for a combiner.

        rows = self._lookup(tf.reshape(values, [-1]))
        rows = tf.reshape(rows, tf.concat([tf.shape(values), [self.output_dim]], 0))
        rows.set_shape(values.shape.concatenate([self.output_dim]))
        if weights is None:
            factors = tf.ones_like(values, rows.dtype)[..., None]
        else:
            factors = tf.cast(inputs.weight_values(ids, weights, self.name), rows.dtype)[..., None]
            rows *= factors

        arrange = functools.partial(inputs.arrange_like, ids, sum_last_axis=bool(self.combiner))
        result = arrange(rows)
        if self.combiner == "mean":
            result = tf.math.divide_no_nan(result, arrange(factors))
        elif self.combiner == "sqrtn":
            squares = arrange(tf.square(factors))
            # An empty bag is divided by 1. The root of 0 would have an infinite gradient.
            result /= tf.sqrt(tf.where(squares > 0, squares, tf.ones_like(squares)))
        return tf.cast(result, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "output_dim": self.output_dim,
            "combiner": self.combiner,
            "initializer": keras.initializers.serialize(self.initializer),
            "key_dtype": self.key_dtype,
        }
