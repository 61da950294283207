"""What the layers share: ids in dense, ragged or sparse batches, and combiners."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._compat import tf_checkpoints
from weightbook.embeddings._table import hashing as _keys
from weightbook.embeddings._table import initial_rows as _initial

COMBINERS = None, "sum", "mean", "sqrtn"


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a whole number above 0; got {value!r}.")
    return int(value)


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


class Lookup(keras.Layer):
    """A subclass gives `_rows`, for a vector of ids."""

    def __init__(
        self, output_dim: int, combiner: str | None, initializer: Any, key_dtype: Any, **kwargs: Any
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.output_dim = positive("output_dim", output_dim)
        self.combiner = one_of("combiner", combiner, COMBINERS)
        self.initializer = keras.initializers.get(initializer)
        self._initial = _initial.of(self.initializer)
        key_dtype = key_dtype.name if isinstance(key_dtype, tf.DType) else key_dtype
        self._key_dtype = one_of("key_dtype", key_dtype, (None, *_keys.KEY_DTYPES))
        one_of("The weights' dtype", self.variable_dtype, ("float32", "float64"))

    @property
    def key_dtype(self) -> str | None:
        return self._key_dtype

    @property
    def input_dtype(self) -> str:
        return self.key_dtype or "int64"

    def _rows(self, ids: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def _accept(self, dtype: Any) -> str:
        """Checks the type of some ids, and gives the type of their keys."""
        key_dtype = _keys.dtype_of(dtype, self.name)
        if self.key_dtype not in (None, key_dtype):
            raise ValueError(
                f"{self.name} has {self.key_dtype} keys, and got {key_dtype}. Convert them, or use "
                "a table for each type."
            )
        return key_dtype

    @tf.autograph.experimental.do_not_convert
    def __call__(self, ids: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(ids, keras.KerasTensor):
            ids = _keys.as_tensor(ids, self.key_dtype)
        return super().__call__(ids, *args, **kwargs)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        if self.combiner and not len(input_shape):
            raise ValueError(f"{self.name} combines along the last axis, and got a single id.")
        return (*(input_shape[:-1] if self.combiner else input_shape), self.output_dim)

    def compute_output_spec(self, ids: keras.KerasTensor, weights: Any = None) -> keras.KerasTensor:
        self._accept(ids.dtype)
        shape = self.compute_output_shape(ids.shape)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=ids.ragged and len(shape) > 2)

    @tf.autograph.experimental.do_not_convert
    def call(self, ids: Any, weights: Any = None) -> Any:
        """The row of each id, times its weight. A combiner joins the rows along the last axis.

        Args:
            ids: Integers or strings in a dense, ragged or sparse tensor.
            weights: A number for each id, in a tensor of the same kind and shape.
        """
        values = _values(ids)
        if values.dtype.is_floating and tf_checkpoints.has_made_up_inputs():
            values = _keys.from_floats(values, self.key_dtype, self.name)
        else:
            self._accept(values.dtype)
        if ids.shape.rank is not None:
            self.compute_output_shape(ids.shape)
        rows = self._rows(tf.reshape(values, [-1]))
        rows = tf.reshape(rows, tf.concat([tf.shape(values), [self.output_dim]], 0))
        rows.set_shape(values.shape.concatenate([self.output_dim]))
        if weights is None:
            factors = tf.ones_like(values, rows.dtype)[..., None]
        else:
            factors = tf.cast(self._weights_for(ids, weights), rows.dtype)[..., None]
            rows *= factors
        arrange = functools.partial(_arranged, ids, bool(self.combiner))
        result = arrange(rows)
        if self.combiner == "mean":
            result = tf.math.divide_no_nan(result, arrange(factors))
        elif self.combiner == "sqrtn":
            squares = arrange(tf.square(factors))
            result /= tf.sqrt(tf.where(squares > 0, squares, tf.ones_like(squares)))
        return tf.cast(result, self.compute_dtype)

    def _weights_for(self, ids: Any, weights: Any) -> tf.Tensor:
        """The weights, laid out as `_values(ids)`."""
        problem = (
            f"The weights for {self.name} must be a tensor of the same kind and shape as its ids, "
            "with a value for each id."
        )
        weights = weights if tf.is_tensor(weights) else tf.constant(weights)
        ours, theirs = _layout(ids), _layout(weights)
        if len(ours) != len(theirs) or _kind(ids) is not _kind(weights):
            raise ValueError(problem)
        try:
            checks = [
                tf.debugging.assert_equal(own, tf.cast(other, own.dtype), problem)
                for own, other in zip(ours, theirs, strict=True)
            ]
        except (tf.errors.InvalidArgumentError, ValueError):
            raise ValueError(problem) from None
        with tf.control_dependencies(checks):
            return tf.ensure_shape(_values(weights), _values(ids).shape)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "output_dim": self.output_dim,
            "combiner": self.combiner,
            "initializer": keras.initializers.serialize(self.initializer),
            "key_dtype": self.key_dtype,
        }


def _kind(tensor: Any) -> type:
    return next((k for k in (tf.RaggedTensor, tf.SparseTensor) if isinstance(tensor, k)), tf.Tensor)


def _values(tensor: Any) -> tf.Tensor:
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.flat_values
    return tensor.values if isinstance(tensor, tf.SparseTensor) else tensor


def _layout(tensor: Any) -> list[tf.Tensor]:
    """What says where the values are."""
    if isinstance(tensor, tf.RaggedTensor):
        return [tf.shape(tensor.flat_values), *tensor.nested_row_splits]
    if isinstance(tensor, tf.SparseTensor):
        return [tf.shape(tensor.values), tensor.indices]
    return [tf.rank(tensor), tf.shape(tensor)]


def _arranged(ids: Any, combine: bool, rows: tf.Tensor) -> Any:
    """Puts each row where its id is, and with `combine` sums along the ids' last axis."""
    if isinstance(ids, tf.SparseTensor):
        axes: Callable[[Any], Any] = lambda x: x[..., :-1] if combine else x  # noqa: E731
        shape = tf.concat([axes(ids.dense_shape), [rows.shape[-1]]], 0)
        result = tf.scatter_nd(axes(ids.indices), rows, shape)
        result.set_shape((ids.shape[:-1] if combine else ids.shape).concatenate(rows.shape[-1:]))
        return result
    if isinstance(ids, tf.RaggedTensor):
        rows = ids.with_flat_values(rows)
    return tf.reduce_sum(rows, -2) if combine else rows
