"""Traces a LayerNormalization in half the ops that Keras takes."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


def plainer_call(layer: Any) -> Callable[..., Any] | None:
    is_stock = type(layer).call is keras.layers.LayerNormalization.call
    is_usual = is_stock and not getattr(layer, "rms_scaling", False)
    return functools.partial(_call, layer) if is_usual else None


def _call(layer: keras.layers.LayerNormalization, inputs: tf.Tensor) -> tf.Tensor:
    rank = inputs.shape.rank
    axes = sorted(axis % rank - rank for axis in keras.tree.flatten(layer.axis))
    if axes != [-1] or inputs.dtype != tf.float32:
        return type(layer).call(layer, inputs)
    centred = inputs - tf.reduce_mean(inputs, axes, True)
    y = centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), axes, True) + layer.epsilon)
    y = y if layer.gamma is None else y * layer.gamma
    return y if layer.beta is None else y + layer.beta
