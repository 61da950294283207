"""The layers and weights of a Keras model, and which weights a technique changes."""

from weightbook._model.checks import check_layer, check_model, check_weights, is_built
from weightbook._model.kinds import Tier, classify, classify_listed
from weightbook._model.overrides import Overrides, Rule, parse_overrides
from weightbook._model.selection import select
from weightbook._model.spellings import in_bits, in_clusters
from weightbook._model.walking import (
    Transparent,
    attribute_paths,
    base_attributes,
    is_functional,
    is_graph,
    is_stock,
    layers,
    layers_by_key,
    symbolic_inputs,
    unwrapped,
    weights,
)
from weightbook._model.weight import Weight
