"""How a tensor lines up with its codebooks.

Every kernel sees a tensor as `[outer, channels, inner]` and its centroids as
`[channels, k]`. One codebook for the whole tensor is the case of one channel.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from weightbook import _codebooks
from weightbook._codebooks import MAX_CLUSTERS

Axis = int | Sequence[int] | None
# A size is a scalar tensor where the shape is not known while tracing.
Layout = tuple[Any, Any, Any]


def index_dtype(number_of_clusters: int) -> tf.DType:
    return tf.as_dtype(_codebooks.index_type(number_of_clusters))


def working_dtype(dtype: tf.DType) -> tf.DType:
    """The type that comparisons and sums run in: half floats are too coarse for either."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def shape_of(tensor: tf.Tensor) -> list[Any]:
    """The shape, with a Python integer for each size that is known."""
    if tensor.shape.rank is None:
        raise ValueError("The tensor's rank is unknown. Give it one with tf.ensure_shape.")
    return [tf.shape(tensor)[i] if n is None else n for i, n in enumerate(tensor.shape)]


def reshaped(tensor: tf.Tensor, shape: Sequence[Any]) -> tf.Tensor:
    """`tf.reshape`, which finds a lone unknown size by itself: that may not fit in an int32."""
    known = [size for size in shape if isinstance(size, int)]
    if len(known) == len(shape) - 1 and all(known):
        shape = [size if isinstance(size, int) else -1 for size in shape]
    return tf.reshape(tensor, shape)


def layout_of(tensor: tf.Tensor, axis: Axis) -> Layout:
    """Splits the shape of `tensor` around the channel axes."""
    shape = shape_of(tensor)
    whole = 1, 1, math.prod(shape)
    if axis is None:
        return whole
    axes = list(axis) if isinstance(axis, Sequence) else [axis]
    if axes and all(-len(shape) <= a < len(shape) for a in axes):
        axes = [a % len(shape) for a in axes]
        first, end = axes[0], axes[0] + len(axes)
        if axes == list(range(first, end)):
            outer, channels, inner = map(math.prod, (shape[:first], shape[first:end], shape[end:]))
            return whole if _is_one(channels) else (outer, channels, inner)
    raise ValueError(
        f"axis={axis!r} must be None, an axis, or consecutive axes of shape {tensor.shape}."
    )


def as_table(centroids: tf.Tensor, layout: Layout, axis: Axis) -> tf.Tensor:
    """Checks the centroids against the layout, and gives them as `[channels, k]`."""
    channels = layout[1] if isinstance(layout[1], int) else None
    expected = [None] if axis is None else [channels, None]
    shape = centroids.shape
    if not shape.is_compatible_with(expected) or not 1 <= (shape[-1] or 0) <= MAX_CLUSTERS:
        wanted = "[k]" if axis is None else f"[{channels or 'channels'}, k]"
        raise ValueError(
            f"With axis={axis!r}, centroids must have shape {wanted} with k from 1 to "
            f"{MAX_CLUSTERS}; got {shape}."
        )
    return centroids[None] if axis is None else centroids


def compact_shape(layout: Layout) -> list[Any]:
    """The layout without its sizes of one, along which XLA would try to vectorise."""
    outer, channels, inner = layout
    if _is_one(channels):
        return [outer * inner]
    return [outer, channels] if _is_one(inner) else [outer, channels, inner]


def compacted(tensor: tf.Tensor) -> tuple[tf.Tensor, Layout]:
    """A tensor of shape `[outer, channels, inner]` in its compact shape, and that layout."""
    outer, channels, inner = shape_of(tensor)
    layout = outer, channels, inner
    return reshaped(tensor, compact_shape(layout)), layout


def along_channels(vectors: tf.Tensor, layout: Layout) -> tf.Tensor:
    """Lines the last axis of `vectors` up with the channels of a tensor of compact shape."""
    return vectors if _is_one(layout[1]) or _is_one(layout[2]) else vectors[..., None]


def table_positions(indices: tf.Tensor, layout: Layout, row_length: int) -> tf.Tensor:
    """Where each index points in a flattened `[channels, row_length]` table."""
    positions = tf.cast(indices, tf.int32)
    if _is_one(layout[1]):
        return positions
    row_starts = along_channels(tf.range(layout[1]) * row_length, layout)
    return tf.reshape(tf.reshape(positions, compact_shape(layout)) + row_starts, shape_of(indices))


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1
