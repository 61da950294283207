"""Traces each endpoint, runs the passes, and saves the result for a converter."""

import dataclasses
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _transforms
from weightbook._base import flags
from weightbook._codebooks import Codebook, Content
from weightbook._model import Weight
from weightbook.embeddings._table.hashing import basic_ops
from weightbook.export import _lookups, _serving
from weightbook.export._endpoints import Endpoint
from weightbook.export._lowering import (
    basics,
    control_flow,
    convolutions,
    dilations,
    folding,
    lists,
    plain_layers,
    plain_ops,
    products,
    stand_ins,
    tensordots,
    views,
)
from weightbook.export._lowering.evaluator import Evaluator, Preferences
from weightbook.export._lowering.places import Places
from weightbook.export._lowering.stand_ins import Use
from weightbook.export._runtime.exported_model import ExportedModel, in_float32, widened
from weightbook.export._runtime.files import layer_names

# For each op, the first of these that has a rule for it and takes it.
_PASSES = (
    *(tensordots, folding, basics, views, dilations, products, convolutions),
    *(control_flow, lists, plain_ops),
)
_RANDOM_OPS = "Random", "Multinomial", "TruncatedNormal"


@dataclasses.dataclass(frozen=True)
class Ports:
    """An endpoint's inputs and outputs. The saved function has `input_name` and `output_name`.

    Attributes:
        saved_name: That of the function in the SavedModel.
        outputs: For each output's name, the place that computes it.
        layer_names: The same names or, where they only count, those of a model's last layers.
        is_random: Whether it draws random numbers.
    """

    saved_name: str
    inputs: list[str]
    outputs: dict[str, str]
    layer_names: list[str]
    is_random: bool


@dataclasses.dataclass(frozen=True)
class Program:
    """What a writer must know of the graph that was converted.

    Attributes:
        folder: The SavedModel.
        ports: Those of each endpoint, by its name.
        uses: What each stand-in stands for, by its number.
        unread: The keys of the weights that no output depends on.
    """

    folder: str
    ports: dict[str, Ports]
    uses: list[Use]
    places: Places
    unread: set[str]

    @property
    def signatures(self) -> list[str]:
        """The names of the endpoints in the SavedModel."""
        return [ports.saved_name for ports in self.ports.values()]

    @property
    def converted(self) -> str:
        """The path for the converter to write to."""
        return f"{self.folder}.converted"


def input_name(position: int) -> str:
    return f"weightbook_input_{position}"


def output_name(position: int) -> str:
    return f"weightbook_output_{position}"


def lower(exported: ExportedModel, preferences: Preferences, folder: str) -> Program:
    places, weights = Places(exported.model), list(exported.contents)
    values = [_as_value(weight, content) for weight, content in exported.contents.items()]
    evaluator = Evaluator([each.RULES for each in _PASSES], values, places, preferences)
    replacements = [
        _transforms.Replacement(weight, functools.partial(_traced, number, value))
        for number, (weight, value) in enumerate(zip(weights, values, strict=True))
    ]
    root, ports, signatures, state = tf.Module(), {}, {}, dict[int, Any]()
    captured: set[int] = set()
    with (
        in_float32(exported.model),
        _lookups.searching_integer_tables(exported.model),
        _transforms.replaceable(exported.model, replacements),
        plain_layers.shadowed(exported.model, preferences.has_recurrent_ops),
        places.tagging_layers(),
        flags.portable(),
        basic_ops(),
    ):
        for position, (name, endpoint) in enumerate(exported.endpoints.items()):
            trace = endpoint.trace(replacements)
            _serving.check_own_weights(exported.model, name, endpoint, trace)
            state |= {id(variable): variable for variable in trace.variables}
            captured |= set(map(id, trace.captured_inputs))
            saved_name = f"endpoint_{position}"
            signatures[saved_name], ports[name] = _lowered(evaluator, endpoint, trace, saved_name)
        # A table that no endpoint reads, such as a tokenizer's, would stop the converter.
        resources = _lookups.resources(exported.model)
        root.resources = [each for each in resources if id(each.resource_handle) in captured]
        root.state = list(state.values())
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, folder, signatures, options)
    floats = (i for i, value in enumerate(values) if _is_float(value))
    unread = {weights[i].key for i in floats if i not in evaluator.read}
    return Program(folder, ports, evaluator.uses, places, unread)


def _is_float(value: Any) -> bool:
    return isinstance(value, views.View) or value.dtype == np.float32


def _as_value(weight: Weight, content: Content) -> Any:
    """Only a matrix of floats can go to a kernel. Any other weight is a constant."""
    dtype, shape = widened(weight.variable.dtype), weight.shape
    if isinstance(content, Codebook) and dtype == "float32" and len(shape) > 1:
        spec = dataclasses.replace(content.spec, dtype=dtype)
        return views.View(weight.key, Codebook.from_arrays(spec, content.arrays), shape)
    values = _codebooks.dense(content).astype(dtype, copy=False)
    is_matrix = dtype == "float32" and len(shape) > 1 and values.size
    return views.View(weight.key, values, shape) if is_matrix else values


def _traced(number: int, value: Any) -> tf.Tensor:
    return stand_ins.in_trace(number, value.shape) if _is_float(value) else tf.constant(value)


def _lowered(
    evaluator: Evaluator, endpoint: Endpoint, trace: Any, saved_name: str
) -> tuple[Any, Ports]:
    # A resource is captured again. Any other tensor that the trace has captured is a constant.
    captured = [x if x.dtype == tf.resource else np.asarray(x) for x in trace.captured_inputs]
    names = list(trace.structured_outputs)
    traced = dict(zip(sorted(names), trace.graph.outputs, strict=True))
    places = {}

    def function(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        results = dict(zip(traced, evaluator.run(trace.graph, [*inputs, *captured]), strict=True))
        outputs = {}
        for position, name in enumerate(names):
            with evaluator.at(evaluator.places.of_traced(traced[name].op, "")):
                y = outputs[output_name(position)] = evaluator.tensor(results[name])
            places[name] = evaluator.places.of_converted(y.op.name) or name
        return outputs

    specs = [
        tf.TensorSpec(spec.shape, spec.dtype, input_name(position))
        for position, spec in enumerate(endpoint.specs.values())
    ]
    lowered = tf.function(function, autograph=False).get_concrete_function(*specs)
    drawn = _serving.op_types(lowered, lambda node: stand_ins.NAME not in node.name)
    is_random = any(word in op for op in drawn for word in _RANDOM_OPS)
    of_layers = layer_names(endpoint.model, names)
    return lowered, Ports(saved_name, list(endpoint.specs), places, of_layers, is_random)
