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


def starts(layout: Layout, k: int, groups: tf.Tensor | None = None) -> tf.Tensor:
    """Where each channel's codebook starts once all are flattened, shaped to broadcast."""
    codebooks = tf.range(layout[1]) if groups is None else tf.cast(groups, tf.int32)
    return along_channels(codebooks * k, layout)


def flat_positions(
    indices: tf.Tensor, layout: Layout, k: int, groups: tf.Tensor | None = None
) -> tf.Tensor:
    """Where each index points, once codebooks of k centroids are flattened."""
    positions = tf.cast(indices, tf.int32)
    if is_one(layout[1]) and groups is None:
        return positions
    compact = tf.reshape(positions, compact_shape(layout))
    return tf.reshape(compact + starts(layout, k, groups), shape_of(indices))
