"""Arithmetic on gradients that leaves the sparse ones sparse."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


def squared_norm(gradient: Any) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):  # From an ordinary Embedding, whose ids may repeat.
        ids, positions = tf.unique(gradient.indices)
        gradient = tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(ids))
    return tf.cast(tf.reduce_sum(tf.square(gradient)), tf.float32)


def all_finite(gradients: Sequence[Any]) -> tf.Tensor:
    """Whether the gradients of every replica are finite. Keras's own check makes them dense."""
    finite = [tf.reduce_all(tf.math.is_finite(_values(g))) for g in gradients if g is not None]
    overflows = tf.cast(~tf.reduce_all(finite), tf.float32)
    return tf.distribute.get_replica_context().all_reduce("sum", overflows) == 0


def _values(gradient: Any) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
