"""A clustered weight whose layer brings its own `ClusteringAlgorithm`."""

from typing import Any

import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _transforms
from weightbook._stacking.settings import Settings
from weightbook._stacking.transforms.algorithm import ClusteringAlgorithm
from weightbook._stacking.transforms.starting import FirstCodebooks
from weightbook._stacking.transforms.weight import ClusteredWeight
from weightbook._transforms import Masked


class CustomClusteredWeight(ClusteredWeight):
    """Leaves both the search and the lookup to the algorithm."""

    is_custom = True

    def __init__(
        self,
        source: _transforms.Source,
        settings: Settings,
        first: FirstCodebooks,
        algorithm: type[ClusteringAlgorithm],
    ) -> None:
        key = source.weight.key
        if settings.cluster_per_channel:
            raise ValueError(
                f"{key} has its own ClusteringAlgorithm, which works with one codebook. "
                f"Pass overrides={{{key!r}: {{'cluster_per_channel': False}}}}."
            )
        self._algorithm_class = algorithm
        super().__init__(source, settings, first)
        self.reads_rows = False  # The algorithm expects the whole weight.

    def _create_centroids(self, initializer: Any, name: str) -> None:
        super()._create_centroids(initializer, name)
        self._algorithm = self._algorithm_class(
            clusters_centroids=self.centroids,
            cluster_gradient_aggregation=self.settings.cluster_gradient_aggregation,
            data_format=getattr(self.weight.layer, "data_format", "channels_last"),
        )

    def bundle_key(self) -> None:
        return None

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        indices = self._pulled(inputs)
        if training:
            self.indices.write(indices)
        indices = tf.cast(indices, tf.int64)
        if inputs.mask is None:
            return Masked(self._algorithm.get_clustered_weight(indices, inputs.values))
        # The algorithm does not know of the zero that takes index 0.
        values = self._algorithm.get_clustered_weight(tf.maximum(indices - 1, 0), inputs.values)
        return Masked(tf.where(inputs.mask, values, tf.zeros_like(values)), inputs.mask)

    def describe(self) -> _codebooks.Content:
        return np.asarray(self.final_values())

    def search(self, rows: tf.Tensor | None = None, centroids: Any = None) -> tf.Tensor:
        return self._pulled(self.source.read())

    def _pulled(self, inputs: Masked) -> tf.Tensor:
        return self.with_zero_index(self._algorithm.get_pulling_indices(inputs.values), inputs.mask)
