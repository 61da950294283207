"""Rounds values to an integer grid. That is elementwise, so XLA does it in one pass."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from weightbook.kernels import _layout
from weightbook.kernels._layout import Layout
from weightbook.kernels._xla import compilation


def nearest_integers(values: tf.Tensor, scales: tf.Tensor, lowest: Any, highest: int) -> tf.Tensor:
    """The integers, as floats, that are nearest to `values / scales` within these bounds.

    `lowest` is a number, or a tensor in the shape of `scales`.
    """
    # On a GPU, a row that is out of range has a scale of zero.
    integers = tf.round(tf.math.divide_no_nan(values, scales))
    integers = tf.maximum(tf.minimum(integers, highest), lowest)
    # Decoding never gives -0.0. Adding zero would not mend that, since XLA leaves the sum out.
    return tf.where(integers == 0, 0.0, integers)


def snap_to_grid(values: tf.Tensor, scales: tf.Tensor, lowest: Any, highest: int) -> tf.Tensor:
    """`nearest_integers` times `scales`. No gradient flows through the result."""
    operands = values, scales, tf.convert_to_tensor(lowest, values.dtype)
    return compilation.call(_snap, _layout.layout_of(values, None), *operands, highest=highest)


def largest_magnitudes(values: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    """What a grid must cover along these axes, which are kept with a size of 1."""
    return compilation.call(_largest, _layout.layout_of(values, None), values, axes=tuple(axes))


def _largest(values: tf.Tensor, layout: Layout, axes: tuple[int, ...]) -> tf.Tensor:
    return tf.reduce_max(tf.abs(values), axes, keepdims=True)


def _snap(
    values: tf.Tensor, scales: tf.Tensor, lowest: tf.Tensor, layout: Layout, highest: int
) -> tf.Tensor:
    return nearest_integers(values, scales, lowest, highest) * scales
