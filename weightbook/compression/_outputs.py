"""Brings the outputs of two models into a form in which they can be subtracted."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# Models rule a class out by giving its logit one of these values: -1e4, -1e9, -inf and the like.
_HIGHEST_MASK, _SURELY_A_MASK = -9e3, -1e8
# Such a value is a mask, and not a result, only if it is this many times larger than all others.
_MASK_GAP = 100


def floats(outputs: Any, required: bool = True) -> list[tf.Tensor]:
    """A model's floating-point outputs, as a flat list of float32 tensors."""
    tensors = [y for y in keras.tree.flatten(outputs) if tf.is_tensor(y)]
    tensors = [y.flat_values if isinstance(y, tf.RaggedTensor) else y for y in tensors]
    found = [tf.cast(y, tf.float32) for y in tensors if y.dtype.is_floating]
    if required and not found:
        raise ValueError(
            "The model has no floating-point output to measure. Use the part of it that gives "
            "the scores."
        )
    return found


def is_masked(y: tf.Tensor) -> tf.Tensor:
    """Where an output holds the huge negative number that stands for "not this one"."""
    y = tf.stop_gradient(y)
    lowest = tf.reduce_min(y)

    def find() -> tf.Tensor:
        is_low = y <= tf.maximum(tf.minimum(0.99 * lowest, _HIGHEST_MASK), _SURELY_A_MASK)
        others = tf.reduce_max(tf.where(is_low, 0.0, tf.abs(y)))
        return (is_low & (y < -_MASK_GAP * others) & (others > 0)) | (y == -np.inf)

    # A language model's outputs are large, and seldom masked.
    return tf.cond(lowest <= _HIGHEST_MASK, find, lambda: tf.zeros(tf.shape(y), tf.bool))


def unmasked(y: tf.Tensor, are_logits: bool = False) -> tf.Tensor:
    """With zero for each masked value or, among logits, a finite number of no probability."""
    return tf.where(is_masked(y), _SURELY_A_MASK if are_logits else 0.0, y)


def pairs(
    expected: list[tf.Tensor], actual: list[tf.Tensor], are_logits: bool = False
) -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
    """Each output of both models, `unmasked`. The shorter is padded with zeros, if they differ."""
    for a, b in zip(expected, actual, strict=True):
        a, b = unmasked(a, are_logits), unmasked(b, are_logits)
        if not a.shape.is_fully_defined() or a.shape != b.shape:
            shape = tf.maximum(tf.shape(a), tf.shape(b))
            a, b = (tf.pad(y, tf.stack([0 * shape, shape - tf.shape(y)], 1)) for y in (a, b))
        yield a, b


def check_shapes(
    model: keras.Model, x: Any, expected: list[tf.Tensor], actual: list[tf.Tensor]
) -> None:
    """Shapes may differ only where they depend on the values, as a list of detections does."""
    if (shapes := [tuple(a.shape) for a in expected]) == [tuple(b.shape) for b in actual]:
        return
    call = tf.function(lambda x: floats(model(x, training=False)), autograph=False)
    fixed = [y.shape for y in call.get_concrete_function(x).outputs]
    fits = len(expected) == len(actual) and all(
        len(a.shape) == len(b.shape) and shape.is_compatible_with(b.shape)
        for a, b, shape in zip(expected, actual, fixed, strict=True)
    )
    if not fits:
        raise ValueError(f"compressed is another model: its outputs are not of shape {shapes}.")
