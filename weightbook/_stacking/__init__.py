"""What lets each technique keep the zeros and clusters that a weight has.

Pruning, clustering and quantization all put a codebook on a weight through `stacks`. So the
transforms that have one are here, with their settings.
"""

from weightbook._stacking.clusterable_layer import ClusterableLayer as ClusterableLayer
from weightbook._stacking.contents import Clustered as Clustered
from weightbook._stacking.contents import adapted_to as adapted_to
from weightbook._stacking.contents import assign_weight as assign_weight
from weightbook._stacking.contents import clustered_weights as clustered_weights
from weightbook._stacking.contents import clustering_in as clustering_in
from weightbook._stacking.contents import codebooks as codebooks
from weightbook._stacking.contents import content_of as content_of
from weightbook._stacking.contents import keep_within_bytes as keep_within_bytes
from weightbook._stacking.contents import misfit as misfit
from weightbook._stacking.contents import read_weight as read_weight
from weightbook._stacking.contents import strip as strip
from weightbook._stacking.planned_wrapper import Options as Options
from weightbook._stacking.planned_wrapper import PlannedWrapper as PlannedWrapper
from weightbook._stacking.settings import CentroidInitialization as CentroidInitialization
from weightbook._stacking.settings import GradientAggregation as GradientAggregation
from weightbook._stacking.settings import Settings as Settings
from weightbook._stacking.settings import SettingsByKey as SettingsByKey
from weightbook._stacking.settings import ZerosOnly as ZerosOnly
from weightbook._stacking.settings import parse as parse
from weightbook._stacking.settings import parse_overrides as parse_overrides
from weightbook._stacking.settings import settings_for as settings_for
from weightbook._stacking.settings import settings_from_config as settings_from_config
from weightbook._stacking.settings import to_json as to_json
from weightbook._stacking.stacks import found_settings as found_settings
from weightbook._stacking.stacks import stacks as stacks
from weightbook._stacking.suitability import can_be_grouped as can_be_grouped
from weightbook._stacking.suitability import can_be_on_grid as can_be_on_grid
from weightbook._stacking.suitability import can_hold as can_hold
from weightbook._stacking.suitability import classify as classify
from weightbook._stacking.suitability import custom_algorithm as custom_algorithm
from weightbook._stacking.transforms.algorithm import ClusteringAlgorithm as ClusteringAlgorithm
from weightbook._stacking.transforms.gradients import TensorFlowOps as TensorFlowOps
from weightbook._stacking.transforms.grid import GridWeight as GridWeight
from weightbook._stacking.transforms.initializers import initial_centroids as initial_centroids
from weightbook._stacking.transforms.starting import Start as Start
