"""`QuantizeConfig`, and the rounding that one asks for."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from weightbook import _transforms
from weightbook._transforms import Masked, shadowing
from weightbook.quantization._activations import sites
from weightbook.quantization.quantizers import Quantizer

# Their outputs have a known range, so a quantizer for one of them rounds its input.
_BOUNDED = keras.activations.softmax, keras.activations.sigmoid, keras.activations.tanh


class QuantizeConfig:
    """Says how to quantize one layer, in place of the default. Any layer works without one.

    >>> class FourBitKernel(wb.quantization.QuantizeConfig):
    ...     def get_weights_and_quantizers(self, layer):
    ...         quantizer = wb.quantization.quantizers.LastValueQuantizer(4, False, True, True)
    ...         return [(layer.kernel, quantizer)]
    >>> layer = wb.quantization.quantize_annotate_layer(keras.layers.Dense(64), FourBitKernel())
    >>> aware = wb.quantization.quantize_apply(keras.Sequential([keras.Input((8,)), layer]))
    >>> len(np.unique(aware(np.eye(8), training=True)))  # These outputs are the kernel's values.
    15

    To load a model that has one, register its class with Keras or use `quantize_scope`.
    """

    def get_weights_and_quantizers(self, layer: keras.Layer) -> list[tuple[Any, Quantizer]]:
        """Returns `(variable, quantizer)` for each weight to round."""
        return []

    def get_activations_and_quantizers(self, layer: keras.Layer) -> list[tuple[Any, Quantizer]]:
        """Returns `(function, quantizer)` for each activation function whose result to round."""
        return []

    def set_quantize_weights(self, layer: keras.Layer, quantize_weights: list[Any]) -> None:
        """Is never called, since each variable reads as its rounded values by itself."""

    def set_quantize_activations(self, layer: keras.Layer, quantize_activations: list[Any]) -> None:
        """Gives the layer these functions in place of its own, for one call."""
        (layer.activation,) = quantize_activations

    def get_output_quantizers(self, layer: keras.Layer) -> list[Quantizer]:
        """Returns a quantizer for each of the layer's outputs, or none."""
        return []

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments."""
        return {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "QuantizeConfig":
        """Takes the constructor's arguments."""
        return cls(**config)


class _Built:
    """A quantizer with its variables, which the wrapper `owner` holds."""

    def __init__(self, quantizer: Quantizer, shape: Any, name: str, owner: keras.Layer) -> None:
        self._quantizer = quantizer
        self.variables = (
            quantizer.build(shape, name.replace("/", "_").replace(" ", "_"), owner) or {}
        )

    def __call__(self, tensor: tf.Tensor, training: bool) -> tf.Tensor:
        rounded = self._quantizer(tf.cast(tensor, tf.float32), training, weights=self.variables)
        return tf.cast(rounded, tensor.dtype)


class CustomQuantizedWeight(_transforms.Transform):
    """Leaves the rounding of a weight to a quantizer."""

    stage = _transforms.Stage.QUANTIZED

    def __init__(
        self, source: _transforms.Source, quantizer: Quantizer, owner: keras.Layer
    ) -> None:
        super().__init__(source)
        self.reads_rows = False
        self._round = _Built(quantizer, self.weight.variable.shape, self.weight.key, owner)

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        values = self._round(inputs.values, training)
        if inputs.mask is not None:  # A quantizer need not have zero among its values.
            values = tf.where(inputs.mask, values, tf.zeros_like(values))
        return Masked(values, inputs.mask)


class CustomActivations:
    """Rounds the activations and outputs of one layer, as its config says."""

    def __init__(
        self, key: str, layer: keras.Layer, config: QuantizeConfig, owner: keras.Layer
    ) -> None:
        self._layer, self._config = layer, config
        self._activations = [
            (function, _Built(quantizer, None, f"{key} activation {i}", owner))
            for i, (function, quantizer) in enumerate(config.get_activations_and_quantizers(layer))
        ]
        outputs = keras.tree.flatten(getattr(layer, "output", None))
        self._outputs = {
            f"output {i}": _Built(quantizer, getattr(y, "shape", None), f"{key} output {i}", owner)
            for i, (quantizer, y) in enumerate(zip(config.get_output_quantizers(layer), outputs))  # noqa: B905
        }

    @property
    def has_variables(self) -> bool:
        quantizers = [*(each for _, each in self._activations), *self._outputs.values()]
        return any(each.variables for each in quantizers)

    def attach(self, is_training: Callable[[], bool]) -> None:
        layer = self._layer

        def rounded(quantizer: _Built, tensor: tf.Tensor) -> tf.Tensor:
            return quantizer(tensor, is_training())

        def activate(function: Any, quantizer: _Built, x: tf.Tensor, **options: Any) -> tf.Tensor:
            if function in _BOUNDED:
                return function(rounded(quantizer, x), **options)
            return rounded(quantizer, function(x, **options))

        def call(*args: Any, **kwargs: Any) -> Any:
            functions = [functools.partial(activate, *pair) for pair in self._activations]
            self._config.set_quantize_activations(view := sites.view_of(layer), functions)
            return type(layer).call(view, *args, **kwargs)

        if self._activations:
            shadowing.shadow(layer, "call", call)
        sites.intercept(layer, lambda place, y: rounded(self._outputs[place], y), self._outputs)
