"""Weight clustering, with the names and arguments of `tfmot.clustering.keras`."""

from weightbook._codebooks import Codebook, Grid, Grouping
from weightbook._stacking import (
    CentroidInitialization,
    ClusterableLayer,
    ClusteringAlgorithm,
    GradientAggregation,
    codebooks,
)
from weightbook.clustering import clusterable_layer, experimental
from weightbook.clustering._callbacks import ClusteringSummaries
from weightbook.clustering._cluster_weights import cluster_scope, cluster_weights, strip_clustering
from weightbook.clustering._report import Report, report
from weightbook.clustering._wrapper import ClusterWeights

__all__ = [
    "CentroidInitialization",
    "ClusterWeights",
    "ClusterableLayer",
    "ClusteringAlgorithm",
    "ClusteringSummaries",
    "Codebook",
    "GradientAggregation",
    "Grid",
    "Grouping",
    "Report",
    "cluster_scope",
    "cluster_weights",
    "clusterable_layer",
    "codebooks",
    "experimental",
    "report",
    "strip_clustering",
]
