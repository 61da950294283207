"""What every technique needs of a Keras model.

Three of the project's four ideas are here: the weight transform (transforms/transform.py), the
selection of weights (selection.py), and the path from a user's data to batches (data.py).
"""

from weightbook._model.checks import (
    check_layer,
    check_model,
    check_unclustered,
    check_weights,
    is_built,
)
from weightbook._model.copying.copier import CopyError, copies, copy_layers, copy_with_values
from weightbook._model.data import (
    Batching,
    calibration_batches,
    check_finite_length,
    chunks,
    is_stream,
    length,
    refusing,
    sliced,
    to_tensors,
    traced,
)
from weightbook._model.inputs import signature_of
from weightbook._model.overrides import Overrides, Rule, in_bits, in_clusters, parse_overrides
from weightbook._model.selection import select
from weightbook._model.structure.kinds import Tier, channel_axes, classify, is_looked_up
from weightbook._model.structure.walking import (
    Transparent,
    Weight,
    attribute_paths,
    is_functional,
    is_graph,
    is_stock,
    layers,
    unwrapped,
    weights,
)
from weightbook._model.transforms.hints import hint_of, set_hint
from weightbook._model.transforms.replacing import Replacement, hooked, replaceable
from weightbook._model.transforms.shadowing import fresh_traces
from weightbook._model.transforms.substitution import (
    Latent,
    latent,
    source_of,
    substituted,
    values_of,
)
from weightbook._model.transforms.transform import Masked, Source, Transform
from weightbook._model.wrapping.layer import Wrapper, options_of, transforms_of, wrap, wrappers
from weightbook._model.wrapping.model import ModelWrapper
from weightbook._model.wrapping.stripping import strip

__all__ = [
    "Batching",
    "CopyError",
    "Latent",
    "Masked",
    "ModelWrapper",
    "Overrides",
    "Replacement",
    "Rule",
    "Source",
    "Tier",
    "Transform",
    "Transparent",
    "Weight",
    "Wrapper",
    "attribute_paths",
    "calibration_batches",
    "channel_axes",
    "check_finite_length",
    "check_layer",
    "check_model",
    "check_unclustered",
    "check_weights",
    "chunks",
    "classify",
    "copies",
    "copy_layers",
    "copy_with_values",
    "fresh_traces",
    "hint_of",
    "hooked",
    "in_bits",
    "in_clusters",
    "is_built",
    "is_functional",
    "is_graph",
    "is_looked_up",
    "is_stock",
    "is_stream",
    "latent",
    "layers",
    "length",
    "options_of",
    "parse_overrides",
    "refusing",
    "replaceable",
    "select",
    "set_hint",
    "signature_of",
    "sliced",
    "source_of",
    "strip",
    "substituted",
    "to_tensors",
    "traced",
    "transforms_of",
    "unwrapped",
    "values_of",
    "weights",
    "wrap",
    "wrappers",
]
