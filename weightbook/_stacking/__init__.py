"""What lets each technique keep the zeros and clusters that a weight has.

Pruning, clustering and quantization all put a codebook on a weight through `stacks`. So the
transforms that have one are here, with their settings.
"""

from weightbook._stacking.clusterable_layer import ClusterableLayer
from weightbook._stacking.contents import (
    Clustered,
    adapted_to,
    assign_weight,
    clustered_weights,
    clustering_in,
    codebooks,
    content_of,
    keep_within_bytes,
    misfit,
    read_weight,
    strip,
)
from weightbook._stacking.planned_wrapper import Options, PlannedWrapper
from weightbook._stacking.settings import (
    CentroidInitialization,
    GradientAggregation,
    Settings,
    SettingsByKey,
    ZerosOnly,
    parse,
    parse_overrides,
    settings_for,
    settings_from_config,
    to_json,
)
from weightbook._stacking.stacks import found_settings, stacks
from weightbook._stacking.suitability import (
    can_be_grouped,
    can_be_on_grid,
    can_hold,
    classify,
    custom_algorithm,
)
from weightbook._stacking.transforms.algorithm import ClusteringAlgorithm
from weightbook._stacking.transforms.gradients import TensorFlowOps
from weightbook._stacking.transforms.grid import GridWeight
from weightbook._stacking.transforms.initializers import initial_centroids
from weightbook._stacking.transforms.starting import Start

__all__ = [
    "CentroidInitialization",
    "ClusterableLayer",
    "Clustered",
    "ClusteringAlgorithm",
    "GradientAggregation",
    "GridWeight",
    "Options",
    "PlannedWrapper",
    "Settings",
    "SettingsByKey",
    "Start",
    "TensorFlowOps",
    "ZerosOnly",
    "adapted_to",
    "assign_weight",
    "can_be_grouped",
    "can_be_on_grid",
    "can_hold",
    "classify",
    "clustered_weights",
    "clustering_in",
    "codebooks",
    "content_of",
    "custom_algorithm",
    "found_settings",
    "initial_centroids",
    "keep_within_bytes",
    "misfit",
    "parse",
    "parse_overrides",
    "read_weight",
    "settings_for",
    "settings_from_config",
    "stacks",
    "strip",
    "to_json",
]
