"""A model's graph for one batch, with each weight as one tensor, and the ops of each layer."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from weightbook import _model
from weightbook._transforms import shadowing
from weightbook.compression._running import Runner


class Call(NamedTuple):
    inputs: list[tf.Tensor]
    outputs: list[tf.Tensor]


class Trace:
    """All its sizes are known, unless they depend on values.

    Attributes:
        ops: Those that the outputs need, in order.
        calls: The first of each layer.
    """

    def __init__(self, runner: Runner) -> None:
        self._keys = {layer: key for key, layer in _model.layers_by_key(runner.model).items()}
        self._layers: dict[str, keras.Layer] = {}
        self.calls: dict[keras.Layer, Call] = {}
        self.all_weights = _model.weights(runner.model)
        self.weights: dict[_model.Weight, tf.Tensor] = {}

        def run(x: Any) -> None:
            self._graph, self.inputs = tf.compat.v1.get_default_graph(), tensors_in(x)
            floats = (w for w in self.all_weights if "float" in w.variable.dtype)
            self.weights = {weight: tf.identity(weight.latent) for weight in floats}
            with shadowing.shadowed(runner.model, ("call", self._recording)):
                runner.outputs(x, self.weights)

        tf.function(run, autograph=False).get_concrete_function(runner.batches[0])
        self.outputs = self.calls[runner.model].outputs
        needed, waiting = set(), [y.op for y in self.outputs]
        while waiting:
            if (op := waiting.pop()) not in needed:
                needed.add(op)
                waiting += [x.op for x in op.inputs]
        self.ops = [op for op in self._graph.get_operations() if op in needed]

    def layer_of(self, op: tf.Operation) -> keras.Layer | None:
        return next(filter(None, map(self._layers.get, reversed(op.name.split("/")))), None)

    def place_of(self, op: tf.Operation) -> str:
        return self._keys.get(self.layer_of(op)) or "the model"

    def _recording(self, layer: keras.Layer) -> Callable[..., Any]:
        call = layer.call

        def recorded(*arguments: Any, **options: Any) -> Any:
            with contextlib.ExitStack() as stack:
                if is_ours := tf.compat.v1.get_default_graph() is self._graph:
                    scope = stack.enter_context(tf.name_scope(f"layer{len(self._layers)}"))
                    self._layers[scope.split("/")[-2]] = layer
                result = call(*arguments, **options)
            if is_ours:
                self.calls.setdefault(layer, Call(*map(_in_graph, (arguments, result))))
            return result

        return recorded


def _in_graph(structure: Any) -> list[tf.Tensor]:
    return list(filter(tf.is_symbolic_tensor, tensors_in(structure)))


def tensors_in(structure: Any) -> list[tf.Tensor]:
    flat = tf.nest.flatten(structure, expand_composites=True)
    return [x for x in flat if isinstance(x, tf.Tensor)]
