"""`ClusteringAlgorithm`, which tfmot's users subclass."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook import kernels
from weightbook._base import arguments
from weightbook._stacking.settings import GradientAggregation
from weightbook._stacking.transforms import gradients


class ClusteringAlgorithm:
    """Assigns a weight's values to centroids.

    >>> algorithm = wb.clustering.ClusteringAlgorithm(tf.Variable([-1.0, 0.0, 2.0]))
    >>> weight = tf.constant([0.2, 1.4, -0.8])
    >>> indices = algorithm.get_pulling_indices(weight)
    >>> algorithm.get_clustered_weight(indices, weight).numpy().tolist()
    [0.0, 2.0, -1.0]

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
        weight, k = tf.convert_to_tensor(original_weight), centroids.shape[-1]

        def to_centroids(of_values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            sums = kernels.centroid_gradient(of_values[0], indices, k)
            if average:
                sums = gradients.means(sums, gradients.cluster_sizes(indices, k, None))
            return [sums]

        values = kernels.gather_centroids(indices, centroids)
        return gradients.of_clustering([weight], [centroids], [values], to_centroids)[0]
