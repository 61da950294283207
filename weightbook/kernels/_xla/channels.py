"""Lines up values with the codebooks of their channels.

XLA tries to vectorise along an axis even if its size is one. So here a tensor has its compact
shape, which is its layout `[outer, channels, inner]` without such axes.
"""

from typing import Any

import tensorflow as tf

from weightbook.kernels._layout import Layout, is_one, reshaped, shape_of


def compact_shape(layout: Layout) -> list[Any]:
    outer, channels, inner = layout
    if is_one(channels):
        return [outer * inner]
    return [outer, channels] if is_one(inner) else [outer, channels, inner]


def compacted(tensor: tf.Tensor) -> tuple[tf.Tensor, Layout]:
    """Gives a tensor of shape `[outer, channels, inner]` in its compact shape, and its layout."""
    outer, channels, inner = shape_of(tensor)
    layout = outer, channels, inner
    return reshaped(tensor, compact_shape(layout)), layout


def along_channels(vectors: tf.Tensor, layout: Layout) -> tf.Tensor:
    """Makes the last axis of `vectors` broadcast along the channels of a compact tensor."""
    return vectors if is_one(layout[1]) or is_one(layout[2]) else vectors[..., None]


def flat_positions(indices: tf.Tensor, layout: Layout, k: int) -> tf.Tensor:
    """Where each index points, once codebooks of shape `[channels, k]` are flattened."""
    positions = tf.cast(indices, tf.int32)
    if is_one(layout[1]):
        return positions
    starts = along_channels(tf.range(layout[1]) * k, layout)
    return tf.reshape(tf.reshape(positions, compact_shape(layout)) + starts, shape_of(indices))
