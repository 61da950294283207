"""Runs a model's step on one replica alone, measures what it computes, and undoes its effects."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._compat import keras_training, tf_distribute
from weightbook._compat.keras_training import overriding, wrapping_method
from weightbook.distribute._cluster import steps
from weightbook.distribute._cluster.world import World, entered
from weightbook.distribute._training import shares
from weightbook.distribute._training.coupling import known

# Of a gradient, or of an example's output, about this many values are compared.
_SAMPLED_VALUES = 1024
# Takes the place of every random number, so that the runs agree. Dropout keeps such a unit.
_DRAWN = 0.96
_DRAWS = "RandomUniform", "RandomStandardNormal", "RandomNormal", "TruncatedNormal"

# A sort of value, and its position among those of that sort, or its name.
Key = tuple[str, Any]


class Rehearsal:
    """One step, traced for any number of examples.

    Attributes:
        measured: The graph's tensors that are compared, by their sort:
            "output"      the rows of a model's output
            "loss"        a compiled loss, before Keras reduces it
            "added"       a term from `add_loss` or a regularizer
            "total"       the result of the user's `compute_loss`
            "gradients"   what the user's `train_step` gives its optimizers
            "log"         what the user's step returns, other than metrics
            "state"       a variable of a metric. Only `run` has these.
        regions: The ops of each compiled loss that is not a known one, and those of the "metrics".
        logged_metrics: For each metric's result that the user's step returns, by its name in the
            logs, the position in `all_metrics`.
        counts_replicas: Whether the user's code may have asked for the number of replicas.
        has_compiled_loss: Whether the step has called one.
    """

    def __init__(
        self, model: keras.Model, step: str, world: World, replicas: int, batch: Any
    ) -> None:
        """Traces the method `step`, which is told that there are this many `replicas`."""
        assert world.strategy is not None
        self._model, self._step, self._strategy = model, step, world.strategy
        self._replicas, self._is_stock = replicas, known.is_stock(getattr(model, step))
        self._structure, self._rank = batch, world.first_rank
        function = tf.function(self._trace, autograph=False)
        with self._strategy.scope(), entered(World()):  # The step may yet create variables.
            self._function = function.get_concrete_function(*map(_any_length, _present(batch)))

    def run(self, batch: Any) -> dict[Key, np.ndarray]:
        model, copies_of = self._model, self._strategy.experimental_local_results
        states = [copies_of(v.value)[0] for v in model.metrics_variables]
        used = [*self._function.variables, *(v.value for v in model.non_trainable_variables)]
        # Only the user's own step could write a trained weight, and a copy of those can be large.
        written = [c for v in used for c in copies_of(v) if not (self._is_stock and c.trainable)]
        before = [(copy, copy.read_value()) for copy in [*written, *states]]
        try:
            for state in states:
                state.assign(tf.zeros_like(state))
            values = self._function(*_present(batch))
            results = dict(zip(self.measured, values, strict=True))
            results |= {("state", i): state for i, state in enumerate(states)}
            return {key: np.asarray(value, np.float64) for key, value in results.items()}
        finally:
            for copy, value in before:
                copy.assign(value)

    def _trace(self, *values: Any) -> list[tf.Tensor]:
        self.graph = tf.compat.v1.get_default_graph()
        self.inputs = tf.nest.flatten(values, expand_composites=True)
        self.measured: dict[Key, tf.Tensor] = {}
        self.regions: dict[Key, list[tf.Operation]] = {}
        self.counts_replicas = self.has_compiled_loss = self._has_counted = False
        self.logged_metrics: dict[str, int] = {}
        self._gradients: list[tf.Tensor] = []
        self._results: list[tuple[int, Any]] = []
        given = iter(values)
        batch = keras.tree.map_structure(
            lambda x: None if x is None else next(given), self._structure
        )
        with (
            # With a function here, TensorFlow keeps these traces of inner tf.functions apart.
            self.graph.device(lambda op: op.device),
            steps.counting_replicas(self._strategy, self._count),
            steps.LoneReplica(self._strategy, self._rank),
            steps.running(steps.ReplicaStep(tf.constant(1), tf.constant(1.0))),
            tf_distribute.replacing_results(_without_chance),
            keras_training.all_of(self._overrides()),
        ):
            result = shares.as_python(getattr(self._model, self._step))(batch)
        if self._step == "predict_step":
            self._measure_outputs(result)
        elif not self._is_stock:
            self.counts_replicas = True
            for name, value in result.items() if isinstance(result, dict) else ():
                if positions := [i for i, given in self._results if given is value]:
                    self.logged_metrics[name] = positions[0]
                elif tf.is_tensor(value) and value.dtype.is_floating:
                    self.measured["log", name] = value
        if self._gradients:
            self.measured["gradients", 0] = tf.concat(self._gradients, 0)
        return [tf.cast(value, tf.float32) for value in self.measured.values()]

    def _overrides(self) -> Iterator[contextlib.AbstractContextManager[None]]:
        model = self._model
        if self._is_stock and known.is_stock(model.compute_loss):
            yield keras_training.wrapping_added_losses(model, self._add_loss)
        yield wrapping_method(model, "compute_loss", self._compute_loss)
        yield keras_training.wrapping_losses(model, self._compiled_loss)
        yield keras_training.wrapping_metrics(model, self._update_metrics)
        for i, metric in enumerate(keras_training.all_metrics(model)):
            yield wrapping_method(metric, "result", functools.partial(self._result, i))
        for optimizer in keras_training.optimizers_of(model):
            yield overriding(optimizer, "apply", self._apply)
        for layer in keras_training.layers_in(model):
            # It is meant to look at a replica's share, or else looks after the others itself.
            if isinstance(layer, keras.layers.BatchNormalization):
                yield wrapping_method(layer, "call", _inferring)

    def _count(self) -> int:
        self._has_counted = True
        return self._replicas

    def _compute_loss(self, compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_custom = not known.is_stock(compute_loss)
        self.counts_replicas |= self._has_counted or is_custom
        loss = compute_loss(*args, **kwargs)
        if not self._is_stock:
            return loss
        self._measure_outputs(args[2])
        if is_custom:
            self.measured["total", 0] = tf.reduce_sum(loss)
        return tf.stop_gradient(loss)  # That saves tracing the backward pass.

    def _measure_outputs(self, outputs: Any) -> None:
        for i, output in enumerate(keras.tree.flatten(outputs)):
            if isinstance(output, tf.Tensor) and output.shape.rank and output.dtype != tf.string:
                self.measured["output", i] = _sampled_rows(output)

    def _add_loss(self, aggregate: Callable[..., Any], loss: Any) -> Any:
        position = sum(sort == "added" for sort, _ in self.measured)
        self.measured["added", position] = tf.reduce_sum(loss)
        return aggregate(loss)

    def _compiled_loss(self, position: int, loss: keras.Loss, y: Any, outputs: Any, _: Any) -> Any:
        """Measures the loss, and returns a plain mean in its place: the trainer makes it one."""
        self.has_compiled_loss = True
        if not known.is_stock(loss):
            with self._region(("loss", position)):
                _, unreduced = keras_training.reduced_and_unreduced(loss, y, outputs)
            if isinstance(unreduced, tf.Tensor):
                # It may call one of Keras's losses, which divide by the number of replicas.
                self.counts_replicas |= self._has_counted and not unreduced.shape.rank
                rows = _sampled_rows(unreduced) if unreduced.shape.rank else unreduced
                self.measured["loss", position] = rows
        parts = [x for x in tf.nest.flatten(outputs, expand_composites=True) if x.dtype.is_floating]
        total = sum(tf.reduce_sum(tf.sin(tf.cast(x, tf.float32))) for x in parts)
        return total / tf.cast(shares.length_of(outputs) * self._replicas, tf.float32)

    def _update_metrics(self, update: Callable[..., Any], *arguments: Any) -> None:
        are_stock = all(map(known.is_stock, keras_training.compiled_metrics(self._model)))
        with contextlib.nullcontext() if are_stock else self._region(("metrics", 0)):
            update(*arguments)
        self.counts_replicas |= self._has_counted and not are_stock

    def _result(self, position: int, result: Callable[[], Any]) -> Any:
        self._results.append((position, value := result()))
        return value

    def _apply(self, grads: Any, trainable_variables: Any = None) -> None:
        for gradient in (gradient for gradient in grads if gradient is not None):
            if isinstance(gradient, tf.IndexedSlices):
                gradient = tf.reduce_sum(gradient.values, 0)
            self._gradients.append(tf.cast(_sampled_rows(gradient[None])[0], tf.float32))

    @contextlib.contextmanager
    def _region(self, key: Key) -> Iterator[None]:
        start, self._has_counted = len(self.graph.get_operations()), False
        yield
        self.regions[key] = self.graph.get_operations()[start:]


def _present(batch: Any) -> list[Any]:
    return [x for x in keras.tree.flatten(batch) if x is not None]


def _any_length(value: Any) -> tf.TypeSpec:
    spec, shape = tf.type_spec_from_value(value), [None, *value.shape[1:]][: value.shape.rank]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def _sampled_rows(tensor: tf.Tensor) -> tf.Tensor:
    width = tf.reduce_prod(tf.shape(tensor)[1:])
    rows = tf.reshape(tensor, [tf.shape(tensor)[0], width])
    return rows[:, :: width // _SAMPLED_VALUES | 1]


def _without_chance(result: tf.Tensor) -> tf.Tensor:
    if result.dtype.is_floating and any(name in result.op.type for name in _DRAWS):
        return tf.zeros_like(result) + _DRAWN
    return result


def _inferring(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return call(*args, **(kwargs | {"training": False} if "training" in kwargs else kwargs))
