"""Makes the replicas' losses, and their gradients, add up to those of the global batch.

Keras multiplies each replica's mean loss by 1 / replicas, and the trainer corrects the gradient for
the size of the replica's share. That is enough for a plain mean over the examples. A sum, or a mean
over a mask or over sample weights, needs the further correction here. `total`, `added` and
`compiled` each wrap a part of Keras's loss, and give one replica's term of the global batch's.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from weightbook._compat import keras_training
from weightbook.distribute._cluster import steps
from weightbook.distribute._cluster.steps import Combination, ReplicaStep
from weightbook.distribute._training import shares
from weightbook.distribute._training.coupling.sharing import Sharing


def with_gradient(value: tf.Tensor, of: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """A tensor that equals `value`, and whose gradient is that of `of * factor`."""

    @tf.custom_gradient
    def replaced(x: tf.Tensor) -> Any:
        return tf.identity(value), lambda gradient: gradient * tf.cast(factor, gradient.dtype)

    return replaced(of)


def total(sharing: Sharing, compute_loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The model's own loss, whose gradient is weighted by the size of the replica's share.

    Weighting the finished gradients would be too late for a synchronized BatchNormalization, which
    mixes those of the replicas during the backward pass.
    """
    step = steps.current()
    step.added_losses, step.gradients_are_weighted = 0, True
    loss = _as_divided_mean(compute_loss(*args, **kwargs), sharing.of("total"))
    return with_gradient(loss, of=loss, factor=step.weight)


def added(sharing: Sharing, aggregate: Callable[[Any], tf.Tensor], loss: Any) -> tf.Tensor:
    """A term from `add_loss` or a regularizer, which Keras takes for a mean."""
    step = steps.current()
    combination, step.added_losses = sharing.of("added", step.added_losses), step.added_losses + 1
    if combination is Combination.MEAN:
        return aggregate(loss)
    return _as_divided_mean(aggregate(loss) * _replicas(), combination)


def compiled(
    sharing: Sharing, position: int, loss: keras.Loss, y_true: Any, y_pred: Any, sample_weight: Any
) -> tf.Tensor:
    """A loss that was given to `compile`."""
    arguments = y_true, y_pred, sample_weight
    if sharing.whole_batches:
        return loss(*arguments)
    if sharing.of("loss", position) is Combination.NONE:
        # Every replica computes one device's loss, from the outputs of all.
        return shares.on_all_examples(loss, *arguments) / _replicas()

    step, reduction = steps.current(), loss.reduction
    value, unreduced = keras_training.reduced_and_unreduced(loss, *arguments)
    masks = [m for m in map(keras_training.mask_of, [y_pred, unreduced]) if m is not None]
    if unreduced is not None and unreduced.shape.rank == 0:  # The function takes its own mean.
        if sample_weight is None and not masks:
            return _as_divided_mean(value, sharing.of("loss", position))
        if not sharing.communicates:  # Keras multiplies that by every example's weight.
            return shares.on_all_examples(loss, *arguments) / _replicas()
    has_examples = step.factor(Combination.SUM)
    if reduction in (None, "none"):
        # Every example counts in full, so this cancels the weight that the trainer applies.
        return with_gradient(value, value, tf.math.divide_no_nan(has_examples, step.weight))
    if reduction == "sum":
        return _as_divided_mean(value, Combination.SUM)
    weights = [functools.reduce(tf.logical_and, masks)] if masks else []
    if reduction == "mean_with_sample_weight" and sample_weight is not None:
        weights.append(tf.convert_to_tensor(sample_weight))
    if not weights:
        return value
    # Keras has divided by this replica's total weight, and by the number of replicas.
    own_weight = has_examples * _sum_of_product(weights)
    return _term_of_global_loss(step, value, own_weight * _replicas(), divisor=own_weight)


def _as_divided_mean(value: tf.Tensor, combination: Combination) -> tf.Tensor:
    if combination is Combination.SUM:
        step = steps.current()
        return _term_of_global_loss(step, value, step.factor(combination), divisor=None)
    return value / _replicas() if combination is Combination.MEAN else value


def _term_of_global_loss(
    step: ReplicaStep, value: tf.Tensor, factor: tf.Tensor, divisor: tf.Tensor | None
) -> tf.Tensor:
    """This replica's term of `sum(value * factor) / sum(divisor)`, with sums over the replicas.

    Keras logs the result times the number of replicas, so its value is the global loss divided by
    that. The trainer multiplies its gradient by `step.weight`, so the gradient is divided by that.
    """
    term = tf.math.multiply_no_nan(tf.cast(tf.stop_gradient(value), tf.float32), factor)
    own = tf.stack([term, 1 / _replicas() if divisor is None else divisor])
    numerator, denominator = tf.unstack(tf.distribute.get_replica_context().all_reduce("sum", own))
    logged = tf.cast(tf.math.divide_no_nan(numerator, denominator) / _replicas(), value.dtype)
    return with_gradient(logged, value, tf.math.divide_no_nan(factor, denominator * step.weight))


def _sum_of_product(weights: list[tf.Tensor]) -> tf.Tensor:
    """The sum of a mask, of sample weights, or of their product."""
    # They share their leading axes, and broadcasting aligns the trailing ones.
    transposed = [tf.transpose(tf.cast(weight, tf.float32)) for weight in weights]
    return tf.reduce_sum(functools.reduce(tf.multiply, transposed))


def _replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync
