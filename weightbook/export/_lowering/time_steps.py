"""Traces a TimeDistributed layer as one step of a larger batch.

Keras traces the inner layer again for each step. If the length is open, it builds a loop instead,
and in some versions that takes the batch size for the length.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from weightbook.kernels._layout import shape_of


def plainer_call(layer: Any) -> Callable[..., Any] | None:
    is_stock = type(layer) is keras.layers.TimeDistributed
    return functools.partial(_call, layer.call) if is_stock else None


def _call(method: Callable[..., Any], inputs: tf.Tensor, mask: Any = None, **others: Any) -> Any:
    def joined(x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(x, [-1, 1, *shape_of(x)[2:]])

    y = method(joined(inputs), mask=None if mask is None else joined(mask), **others)
    return tf.reshape(y, [*shape_of(inputs)[:2], *shape_of(y)[2:]])
