"""Lets a custom layer say which of its weights to cluster."""

import abc
from typing import Any

from weightbook._stacking.transforms.algorithm import ClusteringAlgorithm


class ClusterableLayer(abc.ABC):
    """An optional base for a Keras layer, which replaces the default choice of weights.

    >>> class BiasOnly(keras.layers.Dense, wb.clustering.ClusterableLayer):
    ...     def get_clusterable_weights(self):
    ...         return [("bias", self.bias)]
    >>> layer = wb.cluster_weights(BiasOnly(16), 4)
    >>> layer.build((None, 8))
    >>> list(wb.clustering.codebooks(layer))
    ['bias']
    """

    @abc.abstractmethod
    def get_clusterable_weights(self) -> list[tuple[str, Any]]:
        """Returns `(name, variable)` for each weight to cluster."""

    def get_clusterable_algorithm(self, weight_name: str) -> type[ClusteringAlgorithm] | None:
        """Returns a subclass of `ClusteringAlgorithm` for this weight, or None for the default."""
        return None
