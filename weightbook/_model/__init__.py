"""What every technique needs of a Keras model.

Three of the project's four ideas are here: the weight transform (transforms/transform.py), the
selection of weights (selection.py), and the path from a user's data to batches (data.py).
"""

from weightbook._model.checks import (
    check_layer,
    check_model,
    check_weights,
    is_built,
)
from weightbook._model.copying.copier import CopyError, copies, copy_layers, copy_with_values
from weightbook._model.data import (
    Batch,
    batch_length,
    calibration_batches,
    calibration_inputs,
    evaluation_batches,
    explaining_bad_data,
    fit_arguments,
    frame_as_inputs,
    names_inputs,
    signature_batches,
    trace_for_batches,
)
from weightbook._model.frames import numbers as columns_as_numbers
from weightbook._model.inputs import arrange_inputs, known_specs, signature_of
from weightbook._model.overrides import (
    Overrides,
    Rule,
    in_bits,
    in_clusters,
    parse_overrides,
)
from weightbook._model.preprocessing import has_preprocessor
from weightbook._model.selection import plan_from_config, plan_to_config, select
from weightbook._model.state import State, written_in_calls
from weightbook._model.structure.kinds import (
    Tier,
    channel_axes,
    classify,
    classify_listed,
    input_axis,
    is_looked_up,
)
from weightbook._model.structure.walking import (
    Transparent,
    Weight,
    attribute_paths,
    is_functional,
    is_graph,
    is_stock,
    layers,
    layers_by_key,
    symbolic_inputs,
    unwrapped,
    weights,
)
from weightbook._model.transforms.bundling import BundledTransform
from weightbook._model.transforms.gradients import straight_through
from weightbook._model.transforms.hint_files import HINT_FILE, restore_hints, save_hints_with
from weightbook._model.transforms.hints import recall, set_hint
from weightbook._model.transforms.masking import FrozenZeros, Mask, is_pruned
from weightbook._model.transforms.replacing import Replacement, replaceable
from weightbook._model.transforms.shadowing import shadow, shadowed, unshadow
from weightbook._model.transforms.substitution import (
    Latent,
    current_graph,
    latent,
    source_of,
    substituted,
    top_of,
    values_of,
)
from weightbook._model.transforms.transform import (
    Masked,
    OwnVariable,
    Source,
    Stage,
    Transform,
    stack,
)
from weightbook._model.wrapping.applying import set_input_shape, wrap_each
from weightbook._model.wrapping.layer import (
    Wrapper,
    check_before,
    options_of,
    stage_of,
    transforms_in,
    transforms_of,
    wrap,
    wrappers,
)
from weightbook._model.wrapping.model import ModelWrapper
from weightbook._model.wrapping.stripping import strip

__all__ = [
    "HINT_FILE",
    "Batch",
    "BundledTransform",
    "CopyError",
    "FrozenZeros",
    "Latent",
    "Mask",
    "Masked",
    "ModelWrapper",
    "Overrides",
    "OwnVariable",
    "Replacement",
    "Rule",
    "Source",
    "Stage",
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
    "calibration_inputs",
    "channel_axes",
    "check_before",
    "check_layer",
    "check_model",
    "check_weights",
    "classify",
    "classify_listed",
    "columns_as_numbers",
    "copies",
    "copy_layers",
    "copy_with_values",
    "current_graph",
    "evaluation_batches",
    "explaining_bad_data",
    "fit_arguments",
    "frame_as_inputs",
    "has_preprocessor",
    "in_bits",
    "in_clusters",
    "input_axis",
    "is_built",
    "is_functional",
    "is_graph",
    "is_looked_up",
    "is_pruned",
    "is_stock",
    "known_specs",
    "latent",
    "layers",
    "layers_by_key",
    "names_inputs",
    "options_of",
    "parse_overrides",
    "plan_from_config",
    "plan_to_config",
    "recall",
    "replaceable",
    "restore_hints",
    "save_hints_with",
    "select",
    "set_hint",
    "set_input_shape",
    "shadow",
    "shadowed",
    "signature_batches",
    "signature_of",
    "source_of",
    "stack",
    "stage_of",
    "straight_through",
    "strip",
    "substituted",
    "symbolic_inputs",
    "top_of",
    "trace_for_batches",
    "transforms_in",
    "transforms_of",
    "unshadow",
    "unwrapped",
    "values_of",
    "weights",
    "wrap",
    "wrap_each",
    "wrappers",
    "written_in_calls",
]
