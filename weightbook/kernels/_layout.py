"""Checks the kernels' arguments, and brings them into one standard shape.

Every kernel sees a tensor as `[outer, channels, inner]`, which we call its layout, and its
codebooks as `[channels, k]`. For example, a kernel of shape `[3, 3, 16, 32]` with a codebook for
each filter has the layout `(144, 32, 1)`. With one codebook for the whole tensor it has one
channel, and the layout `(1, 1, 4608)`.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from weightbook._base import packing

Axis = int | Sequence[int] | None
# Each size is an integer, or a scalar tensor if it is not known while tracing.
Layout = tuple[Any, Any, Any]


def index_dtype(number_of_clusters: int) -> tf.DType:
    """The narrowest type that holds an index into this many centroids."""
    return tf.as_dtype(packing.index_type(number_of_clusters))


def shape_of(tensor: tf.Tensor) -> list[Any]:
    """The shape, with a Python integer for each size that is known."""
    if tensor.shape.rank is None:
        raise ValueError("The tensor's rank is unknown. Give it one with tf.ensure_shape.")
    return [tf.shape(tensor)[i] if n is None else n for i, n in enumerate(tensor.shape)]


def is_one(size: Any) -> bool:
    """Whether a size is known to be one while tracing."""
    return isinstance(size, int) and size == 1


def reshaped(tensor: tf.Tensor, shape: Sequence[Any]) -> tf.Tensor:
    """Like `tf.reshape`, but a lone unknown size becomes -1, since it may overflow an int32."""
    known = [size for size in shape if isinstance(size, int)]
    if len(known) == len(shape) - 1 and all(known):
        shape = [size if isinstance(size, int) else -1 for size in shape]
    return tf.reshape(tensor, shape)


def layout_of(tensor: tf.Tensor, axis: Axis) -> Layout:
    """Multiplies out the sizes before the channel axes, along them, and after them."""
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
            return whole if is_one(channels) else (outer, channels, inner)
    raise ValueError(
        f"axis={axis!r} must be None, an axis, or consecutive axes of shape {tensor.shape}."
    )


def as_codebooks(centroids: tf.Tensor, channels: Any, axis: Axis) -> tf.Tensor:
    """Checks the shape of the user's centroids, and gives them as `[channels, k]`."""
    channels = channels if isinstance(channels, int) else None
    expected = [None] if axis is None else [channels, None]
    shape, most = centroids.shape, packing.MAX_CLUSTERS
    if not shape.is_compatible_with(expected) or not 1 <= (shape[-1] or 0) <= most:
        wanted = "[k]" if axis is None else f"[{channels or 'channels'}, k]"
        raise ValueError(
            f"With axis={axis!r}, centroids must have shape {wanted} with k from 1 to "
            f"{most}; got {shape}."
        )
    return centroids[None] if axis is None else centroids


def as_integers(values: Any, name: str) -> tf.Tensor:
    values = tf.convert_to_tensor(values)
    if not values.dtype.is_integer:
        raise ValueError(f"{name} must be integers; got {values.dtype.name}. Cast them.")
    return values
