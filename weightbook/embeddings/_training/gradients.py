"""Arithmetic on gradients that leaves the sparse ones sparse."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

# With fewer values than this, XLA does not repay the time that it takes to compile.
MIN_COMPILED_SIZE = 2**17


def sum_by_key(keys: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The distinct keys, in the order in which they first appear, and the sum of their rows."""
    keys, positions = tf.unique(keys)
    return keys, tf.math.unsorted_segment_sum(rows, positions, tf.size(keys))


def fast_sum_by_key(keys: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`sum_by_key` for a matrix. A large one is summed by XLA, which is about twice as fast."""

    def compiled() -> tuple[tf.Tensor, tf.Tensor]:
        distinct, positions = tf.unique(keys)
        # XLA compiles anew for each shape. Rounding the length up to a multiple of `unit` leaves
        # four lengths between one power of two and the next.
        length = tf.size(positions)
        exponent = tf.math.log(tf.cast(length, tf.float32) / 4 + 1) / tf.math.log(2.0)
        unit = 2 ** tf.cast(exponent, tf.int32)
        padding = [0, -length % unit]
        sums = _compiled_segment_sum(tf.pad(rows, [padding, [0, 0]]), tf.pad(positions, [padding]))
        return distinct, sums[: tf.size(distinct)]

    return tf.cond(tf.size(rows) >= MIN_COMPILED_SIZE, compiled, lambda: sum_by_key(keys, rows))


@tf.function(jit_compile=True, autograph=False, reduce_retracing=True)
def _compiled_segment_sum(rows: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """Returns as many rows as it takes, so that no shape depends on the number of distinct keys."""
    return tf.math.unsorted_segment_sum(rows, positions, tf.shape(rows)[0])


def squared_norm(gradient: Any) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):  # From an ordinary Embedding, whose ids may repeat.
        _, gradient = sum_by_key(gradient.indices, gradient.values)
    return tf.cast(tf.reduce_sum(tf.square(gradient)), tf.float32)


def scale(gradient: Any, factor: tf.Tensor) -> Any:
    values = _values(gradient) * tf.cast(factor, gradient.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values


def all_finite(gradients: Sequence[Any]) -> tf.Tensor:
    """Whether the gradients of every replica are finite. Keras's own check makes them dense."""
    finite = [tf.reduce_all(tf.math.is_finite(_values(g))) for g in gradients if g is not None]
    overflows = tf.cast(~tf.reduce_all(finite), tf.float32)
    return tf.distribute.get_replica_context().all_reduce("sum", overflows) == 0


def _values(gradient: Any) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
