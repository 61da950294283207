"""How training moves the centroids."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from weightbook import _codebooks, kernels

Axis = tuple[int, ...] | None
# From the gradient of a weight's values, and their indices, to the gradient of the centroids.
ToCentroids = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class TensorFlowOps(_codebooks.Ops):
    """The operations of `decode` in TensorFlow, with gradients."""

    def gather(self, values: Any, positions: Any) -> tf.Tensor:
        return tf.gather(values, positions)

    def reshape(self, values: Any, shape: Sequence[int]) -> tf.Tensor:
        return tf.reshape(values, shape)


TENSORFLOW = TensorFlowOps()


def straight_through(
    latent: tf.Tensor,
    centroids: tf.Tensor,
    indices: tf.Tensor,
    values: tf.Tensor,
    to_centroids: ToCentroids,
) -> tf.Tensor:
    """Returns `values`, which are `centroids[indices]`, with the gradients of clustering.

    Rounding has no useful gradient, so `latent` gets that of the values unchanged.
    """

    @tf.custom_gradient
    def gather(latent: tf.Tensor, centroids: tf.Tensor, indices: tf.Tensor) -> Any:
        def backward(gradient: Any) -> tuple[tf.Tensor, tf.Tensor, None]:
            gradient = tf.convert_to_tensor(gradient)
            return gradient, to_centroids(gradient, indices), None

        return tf.identity(values), backward

    return gather(latent, centroids, indices)


def over_members(k: int, axis: Axis, sizes: Callable[[], tf.Tensor] | None) -> ToCentroids:
    """Gives each centroid the sum over its members, divided by `sizes()` if that is given."""

    def to_centroids(gradient: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        sums = kernels.centroid_gradient(gradient, indices, k, axis)
        return sums if sizes is None else _means(sums, sizes())

    return to_centroids


def cluster_sizes(indices: tf.Tensor, number_of_clusters: int, axis: Axis) -> tf.Tensor:
    # Not int32, which TensorFlow keeps in the host's memory.
    ones = tf.ones_like(indices, tf.int64)
    return kernels.centroid_gradient(ones, indices, number_of_clusters, axis)


def constrained(
    centroids: tf.Tensor, indices: tf.Tensor, axis: Axis, constraint: Callable[..., Any] | None
) -> tf.Tensor:
    """Moves each centroid by the mean of what a weight's constraint would move its members."""
    values, k = kernels.gather_centroids(indices, centroids, axis), centroids.shape[-1]
    allowed = constraint(values) if constraint else values
    # In float64, the mean of equal moves is exact.
    sums = kernels.centroid_gradient(tf.cast(allowed - values, tf.float64), indices, k, axis)
    centroids += tf.cast(_means(sums, cluster_sizes(indices, k, axis)), centroids.dtype)
    # This makes a bound such as NonNeg exact, also for a centroid that has no members yet.
    return tf.clip_by_value(centroids, tf.reduce_min(allowed), tf.reduce_max(allowed))


def _means(sums: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    # In float64, since a large cluster's size overflows a half float.
    means = tf.cast(sums, tf.float64) / tf.cast(tf.maximum(sizes, 1), tf.float64)
    return tf.cast(means, sums.dtype)
