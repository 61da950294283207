"""Runs a model on calibration data, with other values for some weights, and leaves it as it was."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from weightbook import _data, _transforms
from weightbook._model import Weight
from weightbook._transforms import shadowing, substitution
from weightbook.compression import _language, _mixtures, _outputs, _photographs

# With `max_error`, one batch in this many is set aside. The error on the inputs that the codebooks
# were fitted to is lower than on new ones.
HELD_OUT_EVERY = 4


class Runner:
    """A model and its batches.

    A batch always runs from the state that the float model is in after the batches before it. So
    a stateful RNN sees its sequences whole, and random outputs get the same noise each time.

    Attributes:
        fitted: The numbers of the batches to fit to.
        calibrated: Those of them that calibration takes.
        held_out: Those of the others.
        can_vary: Whether `again` gives other photographs each time.
        mixing: Above zero, it gives mixtures of any inputs, with this spread.
    """

    mixing = 0.0

    def __init__(self, model: keras.Model, batches: list[Any], holds_out: bool) -> None:
        if holds_out and len(batches) < 2:
            raise ValueError(
                "max_error is judged on inputs that are set aside, so calibration_data must fill "
                "at least two batches. Give more inputs."
            )
        self.model, self.batches = model, batches
        self.state = _data.State(model, batches[0], "calibration_data")
        self.held_out = range(len(batches) - 1, 0, -HELD_OUT_EVERY) if holds_out else range(0)
        self.fitted = [i for i in range(len(batches)) if i not in self.held_out]
        self.calibrated, self.is_language_model = self.fitted, _data.is_language_model(model)
        if self.is_language_model:
            tokens = int(tf.size(keras.tree.flatten(batches[0])[0]))
            self.calibrated = self.fitted[: -(-_language.calibration_tokens(model) // tokens)]
        self.can_vary = all(map(_photographs.are_in, batches))
        self._run_float = self._prepared(lambda x: self.outputs(x, {}))
        self._starts = [self.state.initial]
        for i, x in enumerate(batches[:-1]):
            run = functools.partial(self._run_float, x)
            self._starts.append(self._starts[i] and self.state.call(run, self._starts[i], i)[1])

    def outputs(self, x: Any, values: Mapping[Weight, tf.Tensor]) -> list[tf.Tensor]:
        """The floating-point outputs at inference, with `values` read in place of those weights."""
        replacements = [
            _transforms.Replacement(w, functools.partial(values.get, w)) for w in values
        ]
        with (
            shadowing.shadowed(self.model, ("convolution_op", _as_depthwise)),
            _transforms.replaceable(self.model, replacements),
            substitution.substituted(replacements),
        ):
            return _outputs.floats(self.model(x, training=False), required=False)

    def again(self, i: int, count: int) -> int:
        """The number of batch i, for its use after `count` earlier ones."""
        return i + count * len(self.batches) * (self.can_vary or self.mixing > 0)

    def expected(self, i: int) -> list[tf.Tensor]:
        """The float model's outputs for batch i."""
        return self._call(self._run_float, i)

    def by_batch(
        self, function: Callable[..., Any], *specs: Any, needs_graph: bool = False
    ) -> Callable[..., Any]:
        """Makes `function(x, *others)` take a batch's number for x. `specs` are of the others."""
        prepared = self._prepared(function, *specs, needs_graph=needs_graph)
        return functools.partial(self._call, prepared)

    def in_sequence(self, values: Mapping[Weight, tf.Tensor]) -> Iterator[list[tf.Tensor]]:
        """The outputs for each batch in turn, with the state that these values lead to."""
        run = self._prepared(lambda x: self.outputs(x, values)) if values else self._run_float
        return map(self.state.in_sequence(run), self.batches)

    def _prepared(
        self, function: Callable[..., Any], *specs: Any, needs_graph: bool = False
    ) -> Callable[..., Any]:
        if self.state.has_own_noise and not needs_graph:
            return function
        return _data.trace_for_batches(function, self.batches, *specs)

    def _call(self, function: Callable[..., Any], i: int, *others: Any) -> Any:
        count, own = divmod(i, len(self.batches))
        x = self.batches[own]
        if count and self.mixing:
            x = _mixtures.mixed(x, self.batches[(own + count) % len(self.batches)], self.mixing, i)
        if count and self.can_vary:
            x = _photographs.varied(x, i)
        return self.state.call(lambda: function(x, *others), self._starts[own], i)[0]


def _as_depthwise(layer: Any) -> Callable[..., Any] | None:
    """Keras gives a group for each channel to XLA, which is tens of times slower on a CPU."""
    stock = keras.layers.Conv2D
    is_stock = isinstance(layer, stock) and type(layer).convolution_op is stock.convolution_op
    if not is_stock or not layer.built or len(set(layer.strides)) > 1:
        return None
    is_depthwise = layer.groups > 1 and layer.kernel.shape[2] == 1
    return functools.partial(_depthwise, layer) if is_depthwise else None


def _depthwise(layer: keras.layers.Conv2D, inputs: tf.Tensor, kernel: Any) -> tf.Tensor:
    kernel = tf.reshape(kernel, [*layer.kernel_size, layer.groups, -1])
    options = layer.strides, layer.padding, layer.data_format, layer.dilation_rate
    return keras.ops.depthwise_conv(inputs, kernel, *options)
