"""Quantizers for a `QuantizeConfig`. They compute what tfmot's of the same names do."""

import abc
import dataclasses
from typing import Any

import keras
import tensorflow as tf

from weightbook._base import arguments
from weightbook.quantization._activations import ranges

__all__ = [
    "AllValuesQuantizer",
    "FixedQuantizer",
    "LastValueQuantizer",
    "MovingAverageQuantizer",
    "Quantizer",
]

# These are tfmot's, so that a script moved from there trains as it did.
_FIRST_EXTENT, _DECAY = 6.0, 0.999


class Quantizer(abc.ABC):
    """The base of a quantizer, which rounds one tensor.

    >>> class Halves(wb.quantization.quantizers.Quantizer):
    ...     def build(self, tensor_shape, name, layer):
    ...         return {}
    ...     def __call__(self, inputs, training, weights, **kwargs):
    ...         return inputs + tf.stop_gradient(tf.round(2 * inputs) / 2 - inputs)
    ...     def get_config(self):
    ...         return {}
    >>> Halves()(tf.constant([0.3, 1.1]), False, {}).numpy().tolist()
    [0.5, 1.0]
    """

    @abc.abstractmethod
    def build(self, tensor_shape: Any, name: str, layer: keras.Layer) -> dict[str, Any]:
        """Returns the variables that it needs, which it makes with `layer.add_weight`."""

    @abc.abstractmethod
    def __call__(self, inputs: Any, training: bool, weights: dict[str, Any], **kwargs: Any) -> Any:
        """Returns the rounded `inputs`, which are float32. `weights` is what `build` returned."""

    @abc.abstractmethod
    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Quantizer":
        """Takes the constructor's arguments."""
        return cls(**config)


@dataclasses.dataclass
class _Tracking(Quantizer):
    """Rounds within a range that training calls move. All replicas get the same range."""

    num_bits: int
    per_axis: bool
    symmetric: bool
    narrow_range: bool

    def __post_init__(self) -> None:
        arguments.integer("num_bits", self.num_bits, 2, 16)

    def build(self, tensor_shape: Any, name: str, layer: keras.Layer) -> dict[str, Any]:
        """Returns `min_var` and `max_var`."""
        if self.per_axis and tensor_shape is None:
            raise ValueError(f"The shape of {name} is not known. Give it per_axis=False.")
        return {
            f"{end}_var": layer.add_weight(
                shape=(tensor_shape[-1],) if self.per_axis else (),
                initializer=keras.initializers.Constant(sign * self._first_extent()),
                dtype="float32",
                trainable=False,
                autocast=False,
                name=f"{name}_{end}",
            )
            for end, sign in (("min", -1), ("max", 1))
        }

    def __call__(self, inputs: Any, training: bool, weights: dict[str, Any], **kwargs: Any) -> Any:
        variables = weights["min_var"], weights["max_var"]
        low, high = map(tf.convert_to_tensor, variables)
        if training:
            extents = self._moved(tf.stack([-low, high]), self._extents(tf.stop_gradient(inputs)))
            low, high = -extents[0], extents[1]
            for variable, value in zip(variables, (low, high), strict=True):
                variable.assign(value)
        if not self.per_axis:
            return tf.quantization.fake_quant_with_min_max_vars(
                inputs, low, high, self.num_bits, self.narrow_range
            )
        rows = tf.quantization.fake_quant_with_min_max_vars_per_channel(
            tf.reshape(inputs, [-1, inputs.shape[-1]]), low, high, self.num_bits, self.narrow_range
        )
        return tf.reshape(rows, tf.shape(inputs))

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments."""
        return dataclasses.asdict(self)

    def _extents(self, inputs: tf.Tensor) -> tf.Tensor:
        """How far a range for `inputs` reaches below zero, and above it."""
        axes = list(range(inputs.shape.rank - self.per_axis))
        extremes = tf.stack([-tf.reduce_min(inputs, axes), tf.reduce_max(inputs, axes)])
        below, above = tf.unstack(tf.maximum(ranges.largest_of_replicas(extremes), 0))
        if self.symmetric:  # Without narrow_range, there is one more integer below zero.
            ratio = 1 if self.narrow_range else 1 - 2 / 2**self.num_bits
            below, above = tf.maximum(below, above / ratio), tf.maximum(above, below * ratio)
        return tf.stack([below, above])

    def _first_extent(self) -> float:
        return _FIRST_EXTENT

    @abc.abstractmethod
    def _moved(self, extents: tf.Tensor, seen: tf.Tensor) -> tf.Tensor:
        """The new extents, from the old ones and those of a training call."""


@keras.saving.register_keras_serializable("weightbook")
class LastValueQuantizer(_Tracking):
    """Takes the range of the last training call. It suits weights.

    >>> quantizer = wb.quantization.quantizers.LastValueQuantizer(2, False, True, True)
    >>> weights = quantizer.build((3,), "kernel", keras.Layer())
    >>> quantizer(tf.constant([-2.0, 0.4, 1.5]), True, weights).numpy().tolist()
    [-2.0, 0.0, 2.0]

    Args:
        num_bits: The width of the integers, from 2 to 16.
        per_axis: Whether each position of the last axis has its own range.
        symmetric: Whether the range reaches as far below zero as above.
        narrow_range: Whether to leave out the lowest integer, such as -128.
    """

    def _moved(self, extents: tf.Tensor, seen: tf.Tensor) -> tf.Tensor:
        return seen


@keras.saving.register_keras_serializable("weightbook")
class MovingAverageQuantizer(_Tracking):
    """Moves its range from ±6 by a thousandth of the way to each batch's. It suits activations.

    >>> quantizer = wb.quantization.quantizers.MovingAverageQuantizer(8, False, False, False)
    >>> weights = quantizer.build(None, "output", keras.Layer())
    >>> rounded = quantizer(tf.constant([0.0, 1.0]), True, weights)
    >>> round(float(weights["max_var"].numpy()), 3)
    5.995

    The arguments are those of `LastValueQuantizer`.
    """

    def _moved(self, extents: tf.Tensor, seen: tf.Tensor) -> tf.Tensor:
        return extents + (1 - _DECAY) * (seen - extents)


@keras.saving.register_keras_serializable("weightbook")
class AllValuesQuantizer(_Tracking):
    """Widens its range to cover every value that training has shown it.

    >>> quantizer = wb.quantization.quantizers.AllValuesQuantizer(8, False, False, False)
    >>> weights = quantizer.build(None, "input", keras.Layer())
    >>> for batch in [-1.0, 3.0], [-2.0, 0.5]:
    ...     rounded = quantizer(tf.constant(batch), True, weights)
    >>> [float(variable.numpy()) for variable in weights.values()]
    [-2.0, 3.0]

    The arguments are those of `LastValueQuantizer`.
    """

    def _first_extent(self) -> float:
        return 0

    def _moved(self, extents: tf.Tensor, seen: tf.Tensor) -> tf.Tensor:
        return tf.maximum(extents, seen)


@keras.saving.register_keras_serializable("weightbook")
@dataclasses.dataclass
class FixedQuantizer(Quantizer):
    """Rounds within a range that never changes.

    >>> quantizer = wb.quantization.quantizers.FixedQuantizer(2, 0.0, 3.0, False)
    >>> quantizer(tf.constant([0.4, 1.7, 9.0]), False, {}).numpy().tolist()
    [0.0, 2.0, 3.0]

    Args:
        num_bits: As in `LastValueQuantizer`.
        init_min: The low end of the range.
        init_max: The high end.
        narrow_range: As in `LastValueQuantizer`.
    """

    num_bits: int
    init_min: float
    init_max: float
    narrow_range: bool

    def build(self, tensor_shape: Any, name: str, layer: keras.Layer) -> dict[str, Any]:
        """It needs no variables."""
        return {}

    def __call__(self, inputs: Any, training: bool, weights: dict[str, Any], **kwargs: Any) -> Any:
        ends = float(self.init_min), float(self.init_max)
        return tf.quantization.fake_quant_with_min_max_vars(
            inputs, *ends, self.num_bits, self.narrow_range
        )

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments."""
        return dataclasses.asdict(self)
