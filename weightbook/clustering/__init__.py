"""Weight clustering, with the names and arguments of `tfmot.clustering.keras`."""

from weightbook.clustering import clusterable_layer, experimental
from weightbook.clustering._algorithm import ClusteringAlgorithm
from weightbook.clustering._callbacks import ClusteringSummaries
from weightbook.clustering._cluster import cluster_scope, cluster_weights
from weightbook.clustering._codebook import Codebook, Grouping
from weightbook.clustering._inspect import codebooks, report
from weightbook.clustering._options import CentroidInitialization, GradientAggregation
from weightbook.clustering._report import Report
from weightbook.clustering._strip import strip_clustering
from weightbook.clustering._wrapper import ClusterWeights
from weightbook.clustering.clusterable_layer import ClusterableLayer

__all__ = [
    "CentroidInitialization",
    "ClusterWeights",
    "ClusterableLayer",
    "ClusteringAlgorithm",
    "ClusteringSummaries",
    "Codebook",
    "GradientAggregation",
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
