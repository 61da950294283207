"""How training moves the centroids."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from weightbook import _codebooks, _transforms, kernels

Axis = tuple[int, ...] | None
# From the gradients of some weights' values to those of their centroids.
ToCentroids = Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]


class TensorFlowOps(_codebooks.Ops):
    """The operations of `decode` in TensorFlow, with gradients."""

    def gather(self, values: Any, positions: Any) -> tf.Tensor:
        return tf.gather(values, positions)

    def reshape(self, values: Any, shape: Sequence[int]) -> tf.Tensor:
        return tf.reshape(values, shape)


TENSORFLOW = TensorFlowOps()


def of_clustering(
    latents: Sequence[tf.Tensor],
    centroids: Sequence[tf.Tensor],
    values: Sequence[tf.Tensor],
    to_centroids: ToCentroids,
) -> list[tf.Tensor]:
    """Returns the `values` of some weights, with gradients for their latents and centroids."""
    # TensorFlow makes up a gradient of zeros for a weight that the loss does not depend on. Its
    # centroids must get None, as it does itself, or momentum and weight decay would move them.
    reached: set[int] = set()

    @tf.custom_gradient
    def gathered(*centroids: tf.Tensor) -> Any:
        def backward(*gradients: tf.Tensor) -> list[tf.Tensor | None]:
            sums = to_centroids(gradients)
            # `reached` is empty when a SavedModel traces this function, which must suit any loss.
            chosen = set(reached or range(len(sums)))
            reached.clear()
            return [each if i in chosen else None for i, each in enumerate(sums)]

        return list(values), backward

    pairs = enumerate(zip(latents, gathered(*centroids), strict=True))
    return [
        _transforms.straight_through(*pair, functools.partial(reached.add, i)) for i, pair in pairs
    ]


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
    centroids += tf.cast(means(sums, cluster_sizes(indices, k, axis)), centroids.dtype)
    # This makes a bound such as NonNeg exact, also for a centroid that has no members yet.
    return tf.clip_by_value(centroids, tf.reduce_min(allowed), tf.reduce_max(allowed))


def means(sums: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    # In float64, since a large cluster's size overflows a half float.
    means = tf.cast(sums, tf.float64) / tf.cast(tf.maximum(sizes, 1), tf.float64)
    return tf.cast(means, sums.dtype)
