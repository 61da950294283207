"""Makes the replicas' losses, and their gradients, add up to those of the global batch.

Keras multiplies each replica's mean loss by 1 / replicas, and the trainer corrects the gradient for
the size of the replica's share. That is enough for a plain mean over the examples. A sum, or a mean
over a mask or over sample weights, needs the further correction here.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from weightbook._compat import keras_training
from weightbook.distribute._training.shares import ReplicaStep


def with_gradient(value: tf.Tensor, of: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """A tensor that equals `value`, and whose gradient is that of `of * factor`."""

    @tf.custom_gradient
    def replaced(x: tf.Tensor) -> Any:
        return tf.identity(value), lambda gradient: gradient * tf.cast(factor, gradient.dtype)

    return replaced(of)


@dataclasses.dataclass
class GlobalBatchLoss:
    """Takes the place of a compiled loss, and gives one replica's term of the global batch's loss.

    Attributes:
        loss: The compiled loss.
        replica_step: Returns the state of the calling replica.
    """

    loss: keras.Loss
    replica_step: Callable[[], ReplicaStep]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loss, name)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        step, reduction = self.replica_step(), self.loss.reduction
        value, unreduced = _reduced_and_unreduced(self.loss, y_true, y_pred, sample_weight)
        has_examples = tf.cast(step.examples > 0, tf.float32)
        if reduction in (None, "none"):
            # Every example counts in full, so this cancels the weight that the trainer applies.
            return with_gradient(value, value, tf.math.divide_no_nan(has_examples, step.weight))
        if reduction == "sum":
            return _term_of_global_loss(step, value, factor=has_examples, divisor=None)

        masks = [m for m in map(keras_training.mask_of, [y_pred, unreduced]) if m is not None]
        is_scalar = unreduced is not None and unreduced.shape.rank == 0
        if is_scalar and sample_weight is None and not masks:
            value /= _replicas()  # Keras does not scale a loss function that takes its own mean.
        weights = [functools.reduce(tf.logical_and, masks)] if masks else []
        if reduction == "mean_with_sample_weight" and sample_weight is not None:
            weights.append(tf.convert_to_tensor(sample_weight))
        if not weights:
            return value
        # Keras has divided by this replica's total weight, and by the number of replicas.
        own_weight = has_examples * _sum_of_product(weights)
        return _term_of_global_loss(step, value, own_weight * _replicas(), divisor=own_weight)


def _reduced_and_unreduced(loss: keras.Loss, *arguments: Any) -> tuple[tf.Tensor, Any]:
    """`loss(*arguments)`, and what its `call` returned on the way, or None if it was not called."""
    unreduced = []

    def call(*arguments: Any) -> Any:
        unreduced.append(loss.call(*arguments))
        return unreduced[0]

    # A copy, because the replicas share the loss. `copy.copy` would go through the loss's config,
    # which fails for a function that is not registered.
    recording = object.__new__(type(loss))
    vars(recording).update(vars(loss), call=call)
    value = recording(*arguments)
    return value, unreduced[0] if unreduced else None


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
