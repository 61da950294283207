"""Replaces indices by their centroids, and sums the gradient back into the centroids."""

import functools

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
    layout = _layout.layout_of(indices, 1)
    vectors = tf.reshape(gradient, [-1]), tf.reshape(indices, [-1])
    return [tf.reshape(compilation.call(_sum_by_cluster, layout, *vectors, k=k), [layout[1], k])]


def centroid_gradient_in_groups(
    gradient: tf.Tensor,
    indices: tf.Tensor,
    groups: tf.Tensor,
    scales: tf.Tensor,
    count: int,
    k: int,
) -> list[tf.Tensor]:
    (gradient, layout), (indices, _) = channels.compacted(gradient), channels.compacted(indices)
    operands = gradient, indices, groups, scales
    return [compilation.call(_sum_in_groups, layout, *operands, count=count, k=k)]


def look_up(indices: tf.Tensor, codebooks: tf.Tensor, layout: Layout) -> tf.Tensor:
    positions = channels.flat_positions(indices, layout, codebooks.shape[-1])
    return tf.gather(tf.reshape(codebooks, [-1]), positions)


def look_up_in_groups(
    indices: tf.Tensor, codebooks: tf.Tensor, groups: tf.Tensor, scales: tf.Tensor, layout: Layout
) -> tf.Tensor:
    positions = channels.flat_positions(indices, layout, codebooks.shape[-1], groups)
    centroids = tf.gather(tf.reshape(codebooks, [-1]), positions)
    return centroids * channels.along_channels(scales, layout)


def _sum_in_groups(
    gradient: tf.Tensor,
    indices: tf.Tensor,
    groups: tf.Tensor,
    scales: tf.Tensor,
    layout: Layout,
    count: int,
    k: int,
) -> tf.Tensor:
    scaled = tf.reshape(gradient * channels.along_channels(scales, layout), [-1])
    outer, channel_count, inner = layout
    fills_table = compilation.is_compiled(layout) and channel_count * inner >= 8 * count * k * k
    if fills_table and outer == 1 and channel_count > 1 and inner % 2 == 0:
        return _sum_jointly(scaled, indices[0], k, 2, tf.cast(groups, tf.int32), count)
    positions = tf.reshape(channels.flat_positions(indices, layout, k, groups), [-1])
    return tf.reshape(tf.math.unsorted_segment_sum(scaled, positions, count * k), [count, k])


def _sum_by_cluster(gradient: tf.Tensor, indices: tf.Tensor, layout: Layout, k: int) -> tf.Tensor:
    _, channel_count, inner = layout
    dtype = gradient.dtype
    if dtype.is_floating:
        gradient = tf.cast(gradient, compilation.working_dtype(dtype))
    positions = channels.flat_positions(indices, layout, k)
    together = 4 if k <= 8 else 2  # Either way, the joint table has at most 4,096 rows.
    is_large = compilation.is_compiled(layout) and channel_count == 1 and inner >= _MIN_JOINT_SIZE
    if is_large and k <= _MAX_JOINT_CLUSTERS and inner % together == 0:
        sums = _sum_jointly(gradient, positions[None], k, together, tf.constant([0]), 1)
        return tf.cast(sums[0], dtype)
    add_up = _compiled_sums if compilation.is_compiled(layout) else tf.math.unsorted_segment_sum
    return tf.cast(add_up(gradient, positions, channel_count * k), dtype)


def _compiled_sums(values: tf.Tensor, positions: tf.Tensor, count: int) -> tf.Tensor:
    # XLA writes all the positions to memory before it adds, so they should be narrow.
    narrow = tf.cast(positions, tf.int16) if count <= tf.int16.max else positions
    return tf.math.unsorted_segment_sum(values, narrow, count)


def _sum_jointly(
    gradient: tf.Tensor, indices: tf.Tensor, k: int, together: int, groups: tf.Tensor, count: int
) -> tf.Tensor:
    """Sums by cluster, taking `together` neighbouring values in each step.

    A scatter-add is serial on a CPU. Here the neighbours are added as one vector, into a table
    that has a row for each combination of their indices. That takes fewer steps, and a step less
    often has to wait for the one before. The table is then reduced to a sum for each cluster.

    Each row of `indices` belongs to one of `count` groups, and the result is `[count, k]`.
    """
    neighbours = tf.reshape(tf.cast(indices, tf.int32), [indices.shape[0], -1, together])
    columns = [groups[:, None], *tf.unstack(neighbours, axis=2)]
    combination = functools.reduce(lambda high, low: high * k + low, columns)
    sums = _compiled_sums(
        tf.reshape(gradient, [-1, together]), tf.reshape(combination, [-1]), count * k**together
    )
    by_place = (tf.reshape(sums[:, j], [count, k**j, k, -1]) for j in range(together))
    return tf.add_n([tf.reduce_sum(each, [1, 3]) for each in by_place])
