"""Weight clustering, with the names and arguments of `tfmot.clustering.keras`."""

from weightbook._codebooks import Codebook, Grid, Grouping
from weightbook.clustering import clusterable_layer, experimental
from weightbook.clustering._callbacks import ClusteringSummaries
from weightbook.clustering._cluster_weights import cluster_scope, cluster_weights, strip_clustering
from weightbook.clustering._contents import codebooks
from weightbook.clustering._report import Report, report
from weightbook.clustering._settings import CentroidInitialization, GradientAggregation
from weightbook.clustering._transform.algorithm import ClusteringAlgorithm
from weightbook.clustering._wrapper import ClusterWeights
from weightbook.clustering.clusterable_layer import ClusterableLayer

# isort: split
# Not public: for the packages above this one.
from weightbook.clustering._contents import Clustered as Clustered
from weightbook.clustering._contents import adapted_to as adapted_to
from weightbook.clustering._contents import assign_weight as assign_weight
from weightbook.clustering._contents import clustered_weights as clustered_weights
from weightbook.clustering._contents import clustering_in as clustering_in
from weightbook.clustering._contents import content_of as content_of
from weightbook.clustering._contents import keep_within_bytes as keep_within_bytes
from weightbook.clustering._contents import misfit as misfit
from weightbook.clustering._contents import read_weight as read_weight
from weightbook.clustering._model_wrapper import wrap_with_settings as wrap_with_settings
from weightbook.clustering._selection import can_be_grouped as can_be_grouped
from weightbook.clustering._selection import can_be_on_grid as can_be_on_grid
from weightbook.clustering._selection import can_hold as can_hold
from weightbook.clustering._selection import classify as classify
from weightbook.clustering._selection import custom_algorithm as custom_algorithm
from weightbook.clustering._settings import Settings as Settings
from weightbook.clustering._settings import SettingsByKey as SettingsByKey
from weightbook.clustering._settings import ZerosOnly as ZerosOnly
from weightbook.clustering._settings import settings_for as settings_for
from weightbook.clustering._settings import settings_from_config as settings_from_config
from weightbook.clustering._stacking import found_settings as found_settings
from weightbook.clustering._stacking import stacks as stacks
from weightbook.clustering._transform.gradients import TensorFlowOps as TensorFlowOps
from weightbook.clustering._transform.grid import GridWeight as GridWeight
from weightbook.clustering._transform.initializers import initial_centroids as initial_centroids
from weightbook.clustering._transform.remembered_scales import as_hint as as_hint
from weightbook.clustering._transform.starting import Start as Start
from weightbook.clustering._wrapper import progress as progress
from weightbook.clustering._wrapper import record_of as record_of
from weightbook.clustering._wrapper import set_record as set_record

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
