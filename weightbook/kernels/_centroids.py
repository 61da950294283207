"""The public functions on centroids: finding the nearest, gathering them, and their gradient."""

from typing import Any

import tensorflow as tf

from weightbook.kernels import _dispatch, _layout
from weightbook.kernels._layout import Axis
from weightbook.kernels._triton import jobs
from weightbook.kernels._xla import gather as xla_gather
from weightbook.kernels._xla import nearest as xla_nearest


@tf.autograph.experimental.do_not_convert
def nearest_centroid(values: Any, centroids: Any, axis: Axis = None) -> tf.Tensor:
    """Finds the index of the centroid nearest to each value.

    >>> print(wb.kernels.nearest_centroid([0.9, -0.2, -3.0], [-1.0, 0.0, 1.0]).numpy())
    [2 1 0]

    A tie goes to the lowest index, as in `np.argmin`. A NaN value gets the
    smallest centroid. A NaN centroid counts as infinity, and a subnormal float32 as zero.

    Args:
        values: A floating-point tensor.
        centroids: Shape `[k]`, or `[channels, k]` with `axis`, in any order.
        axis: The axis of `values`, or consecutive axes, along which each channel
            has its own centroids.

    Returns:
        Indices in the shape of `values`: uint8 up to 256 centroids, else uint16.
    """
    return snap(values, centroids, axis, gather=False)[0]


@tf.autograph.experimental.do_not_convert
def snap_to_centroids(
    values: Any, centroids: Any, axis: Axis = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Gives the result of `nearest_centroid`, and the centroids that it points to.

    >>> indices, snapped = wb.kernels.snap_to_centroids([0.9, -0.2], [-0.5, 1.0])
    >>> print(indices.numpy().tolist(), snapped.numpy().tolist())
    [1, 0] [1.0, -0.5]

    On a GPU, this reads the values once for both results.
    """
    indices, snapped = snap(values, centroids, axis, gather=True)
    return indices, snapped


@tf.autograph.experimental.do_not_convert
def gather_centroids(indices: Any, centroids: Any, axis: Axis = None) -> tf.Tensor:
    """Replaces each index by its centroid. No gradient flows through the result.

    Here each row has a codebook of its own:

    >>> centroids = [[1.0, 2.0], [10.0, 20.0]]
    >>> wb.kernels.gather_centroids([[0, 1, 1], [1, 0, 0]], centroids, axis=0).numpy().tolist()
    [[1.0, 2.0, 2.0], [20.0, 10.0, 10.0]]

    Args:
        indices: Integers from 0 to k - 1.
        centroids: Shape `[k]`, or `[channels, k]` with `axis`.
        axis: As in `nearest_centroid`.
    """
    indices = _layout.as_integers(indices, "indices")
    layout = _layout.layout_of(indices, axis)
    codebooks = _layout.as_codebooks(tf.convert_to_tensor(centroids), layout[1], axis)
    operands = _layout.reshaped(indices, layout), codebooks
    (values,) = _dispatch.run(jobs.gather_centroids, xla_gather.gather_centroids, *operands)
    return tf.reshape(values, _layout.shape_of(indices))


@tf.autograph.experimental.do_not_convert
def centroid_gradient(
    gradient: Any, indices: Any, number_of_clusters: int, axis: Axis = None
) -> tf.Tensor:
    """Sums `gradient` over the members of each cluster, which gives the centroids' gradient.

    >>> wb.kernels.centroid_gradient([0.5, 4.0, 1.0], [0, 2, 0], 3).numpy().tolist()
    [1.5, 0.0, 4.0]

    Args:
        gradient: The gradient of the gathered values. A tensor of integer ones counts the members.
        indices: Integers from 0 to `number_of_clusters - 1`, shaped as `gradient`.
        number_of_clusters: The length k of a codebook.
        axis: As in `nearest_centroid`.

    Returns:
        Shape `[k]`, or `[channels, k]` with `axis`, in the type of `gradient`.
    """
    gradient, indices = tf.convert_to_tensor(gradient), _layout.as_integers(indices, "indices")
    if not gradient.shape.is_compatible_with(indices.shape):
        raise ValueError(
            f"gradient and indices must have one shape; got {gradient.shape} and {indices.shape}."
        )
    layout = _layout.layout_of(indices, axis)
    operands = _layout.reshaped(gradient, layout), _layout.reshaped(indices, layout)
    (sums,) = _dispatch.run(
        jobs.centroid_gradient, xla_gather.centroid_gradient, *operands, k=int(number_of_clusters)
    )
    return tf.reshape(sums, [number_of_clusters]) if axis is None else sums


@tf.autograph.experimental.do_not_convert
def snap(values: Any, centroids: Any, axis: Axis, *grouping: Any, gather: bool) -> list[tf.Tensor]:
    """`grouping` is the `groups` and `scales` of `Codebooks`, if channels share their centroids."""
    values = tf.convert_to_tensor(values)
    if not values.dtype.is_floating:
        raise ValueError(f"values must be floating-point; got {values.dtype.name}. Cast them.")
    layout = _layout.layout_of(values, axis)
    centroids = tf.convert_to_tensor(centroids, dtype_hint=values.dtype)
    codebooks = centroids if grouping else _layout.as_codebooks(centroids, layout[1], axis)
    operands = _layout.reshaped(values, layout), codebooks, *grouping
    results = _dispatch.run(jobs.snap, xla_nearest.snap, *operands, gather=gather)
    return [tf.reshape(result, _layout.shape_of(values)) for result in results]
