"""Traces some of Keras's layers in plainer ops than their own, which runtimes do faster."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from weightbook._transforms import shadowing
from weightbook.export._lowering import recurrences
from weightbook.kernels._layout import shape_of


def shadowed(model: keras.Layer, has_recurrent_ops: bool) -> AbstractContextManager[None]:
    """Within this, the model's layers are traced so."""
    loops = [("inner_loop", recurrences.plainer_loop)] if has_recurrent_ops else []
    return shadowing.shadowed(model, ("call", _plainer_call), *loops)


def _plainer_call(layer: Any) -> Callable[..., Any] | None:
    if type(layer) is keras.layers.TimeDistributed:
        return functools.partial(_time_distributed, layer.call)
    is_norm = type(layer).call is keras.layers.LayerNormalization.call
    if is_norm and not getattr(layer, "rms_scaling", False):
        return functools.partial(_layer_norm, layer)
    return None


def _layer_norm(layer: keras.layers.LayerNormalization, inputs: tf.Tensor) -> tf.Tensor:
    """In half the ops that Keras takes."""
    rank = inputs.shape.rank
    axes = sorted(axis % rank - rank for axis in keras.tree.flatten(layer.axis))
    if axes != [-1] or inputs.dtype != tf.float32:
        return type(layer).call(layer, inputs)
    centred = inputs - tf.reduce_mean(inputs, axes, True)
    y = centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), axes, True) + layer.epsilon)
    y = y if layer.gamma is None else y * layer.gamma
    return y if layer.beta is None else y + layer.beta


def _time_distributed(call: Any, inputs: tf.Tensor, mask: Any = None, **others: Any) -> Any:
    """As one step of a larger batch.

    Keras traces the inner layer again for each step. If the length is open, it builds a loop
    instead, and in some versions that takes the batch size for the length.
    """

    def joined(x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(x, [-1, 1, *shape_of(x)[2:]])

    y = call(joined(inputs), mask=None if mask is None else joined(mask), **others)
    return tf.reshape(y, [*shape_of(inputs)[:2], *shape_of(y)[2:]])
