"""Makes the replicas' steps add up to the step of one device on the global batch.

Keras gives each replica's mean loss the weight 1 / replicas, and clips each replica's gradient
by itself. That is right only for equal shares, no masks and no clipping.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from weightbook._compat import keras_optimizers, keras_training
from weightbook.distribute import _external
from weightbook.distribute._batches import Share


@dataclasses.dataclass
class _Step:
    count: tf.Tensor
    weight: tf.Tensor  # The replica's share of the examples, where an equal share is 1.
    is_weighted: bool = False  # Whether the coming gradients already carry that weight.


_replica = threading.local()


@contextlib.contextmanager
def hooks(model: keras.Model) -> Iterator[None]:
    """Weighs the losses and gradients of each `step` that runs in here."""
    outermost = _optimizers(model)
    with contextlib.ExitStack() as stack:
        compute_loss = functools.partial(_weighted_loss, model.compute_loss)
        stack.enter_context(keras_training.overriding(model, "compute_loss", compute_loss))
        stack.enter_context(keras_training.with_losses(model, _Loss))
        for metric in keras_training.output_loss_metrics(model):
            update = functools.partial(_update_by_examples, metric.update_state)
            stack.enter_context(keras_training.overriding(metric, "update_state", update))
        for optimizer in outermost:
            apply = functools.partial(_apply_summed, optimizer, optimizer.apply)
            stack.enter_context(keras_training.overriding(optimizer, "apply", apply))
        while outermost:
            stack.enter_context(keras_optimizers.without_reduction(outermost[-1]))
            outermost += _optimizers(outermost.pop())
        yield


def step(model: keras.Model, function: Callable[[Any], Any], share: Share) -> Any:
    """Calls `function` on a replica's share. With no example, its metrics stay as they were."""
    variables = model.metrics_variables
    before = [tf.identity(variable.value) for variable in variables]
    _replica.step = _Step(tf.cast(share.count, tf.float32), share.fraction * _replicas())
    try:
        logs = function(share.data)
    finally:
        del _replica.step
    for variable, value in zip(variables, before, strict=True):
        variable.assign(tf.where(share.count > 0, variable.value, value))
    return logs


def _replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def _optimizers(owner: Any) -> list[keras.Optimizer]:
    members = (x if isinstance(x, list | tuple) else [x] for x in vars(owner).values())
    found = (x for xs in members for x in xs if isinstance(x, keras.Optimizer))
    inner = _optimizers(owner.layer) if isinstance(vars(owner).get("layer"), keras.Model) else []
    return list({id(optimizer): optimizer for optimizer in [*found, *inner]}.values())


def _with_gradient(value: tf.Tensor, of: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """`value`, with `factor` times the gradient of `of`."""

    @tf.custom_gradient
    def replaced(x: tf.Tensor) -> Any:
        return tf.identity(value), lambda gradient: gradient * tf.cast(factor, gradient.dtype)

    return replaced(of)


def _weighted_loss(compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Here rather than at the optimizer: a synchronized BatchNorm mixes the gradients on the way.
    loss = compute_loss(*args, **kwargs)
    _replica.step.is_weighted = True
    return _with_gradient(loss, loss, _replica.step.weight)


def _update_by_examples(update: Callable[..., Any], loss: tf.Tensor, sample_weight: Any) -> None:
    """Keras weighs an output's loss by the batch size only if that is known while tracing."""
    update(loss, _replica.step.count)


def _apply_summed(
    optimizer: keras.Optimizer,
    apply: Callable[..., Any],
    grads: Any,
    trainable_variables: Any = None,
) -> Any:
    """Sums first, so that clipping and loss scaling see one gradient on every replica."""
    state = _replica.step

    def weighted(gradient: Any) -> Any:
        if isinstance(gradient, tf.IndexedSlices):
            values = weighted(gradient.values)
            return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
        return gradient * tf.cast(state.weight, gradient.dtype)

    grads = [g if g is None or state.is_weighted else weighted(g) for g in grads]
    variables = list(trainable_variables or keras_optimizers.built_with(optimizer))
    own = {i for i, variable in enumerate(variables) if isinstance(variable, _external.StandIn)}
    places = [i for i, g in enumerate(grads) if g is not None and i not in own]
    if places:
        sums = tf.distribute.get_replica_context().all_reduce("sum", [grads[i] for i in places])
        for place, total in zip(places, sums, strict=True):
            grads[place] = total
    return apply(grads, variables or None)


@dataclasses.dataclass
class _Loss:
    """A compiled loss, corrected where it is not a plain mean over the examples."""

    loss: keras.Loss

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loss, name)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        state, seen = _replica.step, []

        def call(*arguments: Any) -> Any:
            seen.append(self.loss.call(*arguments))
            return seen[0]

        # Not copy.copy, which goes through the config and fails on an unregistered function.
        watched = object.__new__(type(self.loss))
        vars(watched).update(vars(self.loss), call=call)
        value = watched(y_true, y_pred, sample_weight)
        masks = [m for m in map(keras_training.mask_of, [y_pred, *seen]) if m is not None]
        present = tf.cast(state.count > 0, tf.float32)
        if self.loss.reduction in (None, "none"):
            return _with_gradient(value, value, tf.math.divide_no_nan(present, state.weight))
        if self.loss.reduction == "sum":
            return _over_replicas(value, present, None)

        if seen and seen[0].shape.rank == 0 and sample_weight is None and not masks:
            value /= _replicas()  # Keras leaves a loss that is already a mean unscaled.
        weights = [functools.reduce(tf.logical_and, masks)] if masks else []
        if self.loss.reduction == "mean_with_sample_weight" and sample_weight is not None:
            weights.append(tf.convert_to_tensor(sample_weight))
        if not weights:
            return value
        divisor = present * _total(weights)
        return _over_replicas(value, divisor * _replicas(), divisor)


def _total(weights: list[tf.Tensor]) -> tf.Tensor:
    """The sum of a mask, of sample weights, or of their product."""
    # Transposed, they broadcast along the batch.
    columns = [tf.transpose(tf.cast(weight, tf.float32)) for weight in weights]
    return tf.reduce_sum(functools.reduce(tf.multiply, columns))


def _over_replicas(value: tf.Tensor, factor: tf.Tensor, divisor: tf.Tensor | None) -> tf.Tensor:
    """This replica's term of the loss `sum(value * factor) / sum(divisor)`, as Keras expects it.

    Keras logs `replicas` times the value, and `_weighted_loss` is yet to weigh the gradient.
    """
    term = tf.math.multiply_no_nan(tf.cast(tf.stop_gradient(value), tf.float32), factor)
    own = tf.stack([term, 1 / _replicas() if divisor is None else divisor])
    total, below = tf.unstack(tf.distribute.get_replica_context().all_reduce("sum", own))
    logged = tf.cast(tf.math.divide_no_nan(total, below) / _replicas(), value.dtype)
    return _with_gradient(
        logged, value, tf.math.divide_no_nan(factor, below * _replica.step.weight)
    )
