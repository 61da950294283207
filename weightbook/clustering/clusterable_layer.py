"""Lets a custom layer say which of its weights to cluster."""

import abc
from typing import Any

from weightbook.clustering._algorithm import ClusteringAlgorithm

__all__ = ["ClusterableLayer"]


class ClusterableLayer(abc.ABC):
    """An optional base for a Keras layer, which replaces the default choice of weights."""

    @abc.abstractmethod
    def get_clusterable_weights(self) -> list[tuple[str, Any]]:
        """Returns `(name, variable)` for each weight to cluster."""

    def get_clusterable_algorithm(self, weight_name: str) -> type[ClusteringAlgorithm] | None:
        """Returns a subclass of `ClusteringAlgorithm` for this weight, or None for the default."""
        return None
