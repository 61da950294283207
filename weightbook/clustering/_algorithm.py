"""The forward and backward pass of a clustered weight."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from weightbook import kernels
from weightbook._base import arguments
from weightbook.clustering._options import GradientAggregation
from weightbook.kernels import Axis


def straight_through(
    weight: tf.Tensor,
    centroids: tf.Tensor,
    indices: tf.Tensor,
    values: tf.Tensor,
    axis: Axis,
    sizes: Callable[[], tf.Tensor] | None,
) -> tf.Tensor:
    """Gives `values`, which are `centroids[indices]`, a gradient to those and to `weight`.

    A centroid gets the sum over its members, divided by `sizes()` if that is given.
    """

    @tf.custom_gradient
    def gather(weight: tf.Tensor, centroids: tf.Tensor, indices: tf.Tensor) -> Any:
        def backward(gradient: Any) -> tuple[tf.Tensor, tf.Tensor, None]:
            gradient = tf.convert_to_tensor(gradient)
            sums = kernels.centroid_gradient(gradient, indices, centroids.shape[-1], axis)
            if sizes is not None:
                # In float64, since a large cluster's size overflows a half float.
                means = tf.cast(sums, tf.float64) / tf.cast(tf.maximum(sizes(), 1), tf.float64)
                sums = tf.cast(means, sums.dtype)
            return gradient, sums, None

        return tf.identity(values), backward

    return gather(weight, centroids, indices)


def cluster_sizes(indices: tf.Tensor, number_of_clusters: int, axis: Axis) -> tf.Tensor:
    # Not int32, which TensorFlow keeps in the host's memory.
    ones = tf.ones_like(indices, tf.int64)
    return kernels.centroid_gradient(ones, indices, number_of_clusters, axis)


class ClusteringAlgorithm:
    """Assigns a weight's values to centroids.

    Subclass it and return the subclass from `ClusterableLayer.get_clusterable_algorithm`
    to assign them in another way.

    Args:
        clusters_centroids: A variable of shape `[k]`.
        cluster_gradient_aggregation: How a centroid's gradient is made from its members'.
        data_format: The layer's, for subclasses that need it.
    """

    def __init__(
        self,
        clusters_centroids: Any,
        cluster_gradient_aggregation: GradientAggregation | str = GradientAggregation.SUM,
        data_format: str | None = None,
    ) -> None:
        if not isinstance(clusters_centroids, tf.Variable | keras.Variable):
            raise ValueError(
                "clusters_centroids must be a variable, so that it can be trained; got "
                f"{type(clusters_centroids).__name__}."
            )
        self.cluster_centroids = clusters_centroids
        self.cluster_gradient_aggregation = arguments.member(
            GradientAggregation, "cluster_gradient_aggregation", cluster_gradient_aggregation
        )
        self.data_format = data_format

    def get_pulling_indices(self, weight: Any, centroids: Any = None) -> tf.Tensor:
        """The int64 index of the centroid nearest to each value of `weight`."""
        centroids = self.cluster_centroids if centroids is None else centroids
        return tf.cast(kernels.nearest_centroid(weight, centroids), tf.int64)

    def get_clustered_weight(self, pulling_indices: Any, original_weight: Any) -> tf.Tensor:
        """The centroids at these indices. The gradient reaches them and `original_weight`."""
        centroids = tf.convert_to_tensor(self.cluster_centroids)
        indices = tf.convert_to_tensor(pulling_indices)
        average = self.cluster_gradient_aggregation is GradientAggregation.AVG
        sizes = (lambda: cluster_sizes(indices, centroids.shape[-1], None)) if average else None
        weight = tf.convert_to_tensor(original_weight)
        values = kernels.gather_centroids(indices, centroids)
        return straight_through(weight, centroids, indices, values, None, sizes)
