"""Weight clustering, with the names and arguments of `tfmot.clustering.keras`."""

from weightbook._codebooks import Codebook, Grouping
from weightbook.clustering import clusterable_layer, experimental
from weightbook.clustering._algorithm import ClusteringAlgorithm
from weightbook.clustering._callbacks import ClusteringSummaries
from weightbook.clustering._cluster import cluster_scope, cluster_weights
from weightbook.clustering._inspect import codebooks, report
from weightbook.clustering._options import CentroidInitialization, GradientAggregation
from weightbook.clustering._report import Report
from weightbook.clustering._strip import strip_clustering
from weightbook.clustering._wrapper import ClusterWeights
from weightbook.clustering.clusterable_layer import ClusterableLayer

# isort: split
# Not public: for the packages above this one.
from weightbook.clustering._assigning import _for_weight as adapted_to  # noqa: F401
from weightbook.clustering._assigning import _misfit as misfit  # noqa: F401
from weightbook.clustering._assigning import assign as assign_weight  # noqa: F401
from weightbook.clustering._copy import CopyError as CopyError
from weightbook.clustering._copy import copies as copies
from weightbook.clustering._copy import copy_layers as copy_layers
from weightbook.clustering._copy import copy_with_values as copy_with_values
from weightbook.clustering._grouped import can_be_grouped as can_be_grouped
from weightbook.clustering._initialisers import initial_centroids as initial_centroids
from weightbook.clustering._inspect import clustered_weights as clustered_weights
from weightbook.clustering._inspect import content_of as content_of
from weightbook.clustering._kinds import Tier as Tier
from weightbook.clustering._kinds import channel_axes as channel_axes
from weightbook.clustering._kinds import classify as classify
from weightbook.clustering._kinds import is_looked_up as is_looked_up
from weightbook.clustering._kinds import listing as listing
from weightbook.clustering._model import wrap_with_settings as wrap_with_settings
from weightbook.clustering._options import GroupedSettings as GroupedSettings
from weightbook.clustering._options import Settings as Settings
from weightbook.clustering._options import parse as parse_settings  # noqa: F401
from weightbook.clustering._plan import Plan as SettingsByKey  # noqa: F401
from weightbook.clustering._plan import make_plan as make_plan
from weightbook.clustering._plan import parse_overrides as parse_overrides
from weightbook.clustering._weight import ClusteredWeight as ClusteredWeight
from weightbook.clustering._wrapper import progress as progress
from weightbook.clustering._wrapper import record_of as record_of
from weightbook.clustering._wrapper import set_record as set_record
from weightbook.clustering._wrapper import wrappers as wrappers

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
