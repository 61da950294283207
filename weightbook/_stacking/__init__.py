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
from weightbook._stacking.selecting_wrapper import Options, SelectingWrapper
from weightbook._stacking.settings import (
    CentroidInitialization,
    GradientAggregation,
    Settings,
    Skipped,
    ZerosOnly,
    parse,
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
