"""Replaces indices by their centroids, and sums the gradient back into the centroids."""

from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.kernels import _layout
from weightbook.kernels._layout import Layout
from weightbook.kernels._xla import channels, compilation

# With more clusters, the table of `_sum_jointly` no longer fits in the cache.
_MAX_JOINT_CLUSTERS = 64
# With fewer values, clearing and reducing that table costs more than it saves.
_MIN_JOINT_SIZE = 2**17


def gather_centroids(indices: tf.Tensor, codebooks: tf.Tensor) -> list[tf.Tensor]:
    compact, layout = channels.compacted(indices)
    return [_layout.reshaped(compilation.call(look_up, layout, compact, codebooks), layout)]


def centroid_gradient(gradient: tf.Tensor, indices: tf.Tensor, k: int) -> list[tf.Tensor]:
    count = _layout.layout_of(indices, 1)[1]
    return [_sums(gradient, indices, tf.range(count), k, count if isinstance(count, int) else None)]


def centroid_gradient_in_groups(
    gradient: tf.Tensor,
    indices: tf.Tensor,
    groups: tf.Tensor,
    scales: tf.Tensor,
    count: int,
    k: int,
) -> list[tf.Tensor]:
    if not np.all(tf.get_static_value(scales) == 1):  # A bundle's scales are.
        compact, layout = channels.compacted(gradient)
        gradient = compilation.call(_scaled, layout, compact, scales)
    return [_sums(gradient, indices, groups, k, count)]


def look_up(indices: tf.Tensor, codebooks: tf.Tensor, layout: Layout) -> tf.Tensor:
    positions = channels.flat_positions(indices, layout, codebooks.shape[-1])
    return tf.gather(tf.reshape(codebooks, [-1]), positions)


def look_up_in_groups(
    indices: tf.Tensor, codebooks: tf.Tensor, groups: tf.Tensor, scales: tf.Tensor, layout: Layout
) -> tf.Tensor:
    positions = channels.flat_positions(indices, layout, codebooks.shape[-1], groups)
    return _scaled(tf.gather(tf.reshape(codebooks, [-1]), positions), scales, layout)


def _scaled(values: tf.Tensor, scales: tf.Tensor, layout: Layout) -> tf.Tensor:
    return values * channels.along_channels(scales, layout)


def _sums(
    gradient: tf.Tensor, indices: tf.Tensor, groups: tf.Tensor, k: int, count: Any
) -> tf.Tensor:
    """The `[count, k]` sums. A `count` of None is the number of channels, where that is open."""
    outer, channel_count, inner = layout = _layout.layout_of(indices, 1)
    together = 4 if k <= 8 and count == 1 else 2
    if (
        compilation.is_compiled(layout)
        and indices.dtype == tf.uint8
        and k <= _MAX_JOINT_CLUSTERS
        and (outer, inner % together) == (1, 0)
        and channel_count * inner >= max(_MIN_JOINT_SIZE, 8 * count * k**together)
    ):
        neighbours = tf.reshape(indices, [channel_count, -1, together])
        words = tf.bitcast(neighbours, tf.int32 if together == 4 else tf.int16)
        rows = tf.reshape(gradient, [-1, together])
        return compilation.call(_sum_jointly, layout, rows, words, groups, count=count, k=k)
    vectors = tf.reshape(gradient, [-1]), tf.reshape(indices, [-1])
    return compilation.call(_sum_each, layout, *vectors, groups, count=count, k=k)


def _sum_each(
    gradient: tf.Tensor, indices: tf.Tensor, groups: tf.Tensor, layout: Layout, count: Any, k: int
) -> tf.Tensor:
    positions = channels.flat_positions(indices, layout, k, groups)
    count = layout[1] if count is None else count
    sums = _scattered(gradient, positions, count * k, layout)
    return tf.cast(tf.reshape(sums, [count, k]), gradient.dtype)


def _sum_jointly(
    gradient: tf.Tensor, words: tf.Tensor, groups: tf.Tensor, layout: Layout, count: int, k: int
) -> tf.Tensor:
    """Sums by cluster, taking a row of `gradient` in each step. A word holds that row's indices.

    A scatter-add is serial on a CPU. Here the neighbours are added as one vector, into a table
    that has a row for each combination of their indices. That takes fewer steps, and a step less
    often has to wait for the one before. The table is then reduced to a sum for each cluster.
    """
    together, words = gradient.shape[1], tf.cast(words, tf.int32)
    combination = tf.cast(groups, tf.int32)[:, None]
    for j in range(together):
        index = tf.bitwise.bitwise_and(tf.bitwise.right_shift(words, 8 * j), 255)
        combination = combination * k + index
    sums = _scattered(gradient, tf.reshape(combination, [-1]), count * k**together, layout)
    by_place = (tf.reshape(sums[:, j], [count, k**j, k, -1]) for j in range(together))
    return tf.cast(tf.add_n([tf.reduce_sum(each, [1, 3]) for each in by_place]), gradient.dtype)


def _scattered(values: tf.Tensor, positions: tf.Tensor, count: Any, layout: Layout) -> tf.Tensor:
    if values.dtype.is_floating:
        values = tf.cast(values, compilation.working_dtype(values.dtype))
    # XLA writes all the positions to memory before it adds, so they should be narrow.
    if compilation.is_compiled(layout) and count <= tf.int16.max:
        positions = tf.cast(positions, tf.int16)
    return tf.math.unsorted_segment_sum(values, positions, count)
