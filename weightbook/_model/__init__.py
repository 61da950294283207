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
    Batch,
    batch_length,
    calibration_batches,
    evaluation_batches,
    explaining_bad_data,
    fit_arguments,
    frame_as_inputs,
    has_preprocessor,
    signature_batches,
    trace_for_batches,
)
from weightbook._model.frames import numbers as column_as_numbers
from weightbook._model.inputs import arrange_inputs, known_specs, signature_of
from weightbook._model.overrides import Overrides, Rule, in_bits, in_clusters, parse_overrides
from weightbook._model.selection import select
from weightbook._model.state import State, written_in_call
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
from weightbook._model.transforms.bundling import BundledTransform
from weightbook._model.transforms.hints import hint_of, set_hint
from weightbook._model.transforms.replacing import Replacement, replaceable
from weightbook._model.transforms.substitution import (
    Latent,
    latent,
    source_of,
    substituted,
    values_of,
)
from weightbook._model.transforms.transform import Masked, Source, Transform
from weightbook._model.wrapping.layer import (
    Wrapper,
    options_of,
    transforms_in,
    transforms_of,
    wrap,
    wrappers,
)
from weightbook._model.wrapping.model import ModelWrapper
from weightbook._model.wrapping.stripping import strip

__all__ = [
    "Batch",
    "BundledTransform",
    "CopyError",
    "Latent",
    "Masked",
    "ModelWrapper",
    "Overrides",
    "Replacement",
    "Rule",
    "Source",
    "State",
    "Tier",
    "Transform",
    "Transparent",
    "Weight",
    "Wrapper",
    "arrange_inputs",
    "attribute_paths",
    "batch_length",
    "calibration_batches",
    "channel_axes",
    "check_layer",
    "check_model",
    "check_unclustered",
    "check_weights",
    "classify",
    "column_as_numbers",
    "copies",
    "copy_layers",
    "copy_with_values",
    "evaluation_batches",
    "explaining_bad_data",
    "fit_arguments",
    "frame_as_inputs",
    "has_preprocessor",
    "hint_of",
    "in_bits",
    "in_clusters",
    "is_built",
    "is_functional",
    "is_graph",
    "is_looked_up",
    "is_stock",
    "known_specs",
    "latent",
    "layers",
    "options_of",
    "parse_overrides",
    "replaceable",
    "select",
    "set_hint",
    "signature_batches",
    "signature_of",
    "source_of",
    "strip",
    "substituted",
    "trace_for_batches",
    "transforms_in",
    "transforms_of",
    "unwrapped",
    "values_of",
    "weights",
    "wrap",
    "wrappers",
    "written_in_call",
]
