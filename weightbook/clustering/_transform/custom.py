"""A clustered weight whose layer brings its own `ClusteringAlgorithm`."""

from typing import Any

import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model
from weightbook._model import Masked
from weightbook.clustering._settings import Settings
from weightbook.clustering._transform.algorithm import ClusteringAlgorithm
from weightbook.clustering._transform.weight import ClusteredWeight, Start


class CustomClusteredWeight(ClusteredWeight):
    """Leaves both the search and the lookup to the algorithm."""

    is_custom = True

    def __init__(
        self,
        source: _model.Source,
        settings: Settings,
        start: Start,
        algorithm: type[ClusteringAlgorithm],
    ) -> None:
        key = source.weight.key
        if settings.cluster_per_channel:
            raise ValueError(
                f"{key} has its own ClusteringAlgorithm, which works with one codebook. "
                f"Pass overrides={{{key!r}: {{'cluster_per_channel': False}}}}."
            )
        self._algorithm_class = algorithm
        super().__init__(source, settings, start)
        self.reads_rows = False  # The algorithm expects the whole weight.

    def _create_centroids(self, initializer: Any, name: str) -> None:
        super()._create_centroids(initializer, name)
        self._algorithm = self._algorithm_class(
            clusters_centroids=self.centroids,
            cluster_gradient_aggregation=self.settings.cluster_gradient_aggregation,
            data_format=getattr(self.weight.layer, "data_format", "channels_last"),
        )

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        indices = self._nearest(inputs, self._table())
        if training:
            self._store(indices)
        indices = tf.cast(indices, tf.int64)
        if inputs.mask is None:
            return Masked(self._algorithm.get_clustered_weight(indices, inputs.values))
        # The algorithm does not know of the zero that takes index 0.
        values = self._algorithm.get_clustered_weight(tf.maximum(indices - 1, 0), inputs.values)
        return Masked(tf.where(inputs.mask, values, tf.zeros_like(values)), inputs.mask)

    def describe(self) -> _codebooks.Content:
        return np.asarray(self.final_values())

    def _search(self, values: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
        return self._algorithm.get_pulling_indices(values)
