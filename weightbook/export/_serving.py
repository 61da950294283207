"""Traces a model's inference with other tensors in place of its weights, and saves that."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook import _codebooks, _model, _stacking, distribute, kernels
from weightbook._model import Replacement
from weightbook.export import _lookups, _reading


def constant(item: _reading.ModelWeight) -> Replacement:
    """Puts the weight's values into the graph itself."""
    return Replacement(item.weight, lambda: tf.constant(_codebooks.dense(item.content)))


def read_only(
    model: keras.Layer, signature: list[Any], warn: bool = True
) -> Iterator[_reading.ModelWeight]:
    """The weights that inference surely leaves as they are. Any other must stay a variable."""
    inner = (layer for layer in _model.layers(model) if not isinstance(layer, _model.Wrapper))
    # A custom layer may write even to its kernel, as one that masks it does.
    is_stock = all(_model.is_stock(type(layer)) for layer in inner)
    written = set() if is_stock else _model.written_in_call(model, signature)
    for item in _reading.read(model, warn):
        layer = item.weight.layer
        is_fixed = isinstance(layer, keras.layers.BatchNormalization) or layer.quantization_mode
        is_trained = _stacking.classify(item.weight)[0] < _model.Tier.STATE
        if item.transform or ((is_fixed or is_trained) and id(item.weight.variable) not in written):
            yield item


def op_types(trace: Any) -> set[str]:
    """Of a traced function, and of those that it calls."""
    graph = trace.graph.as_graph_def()
    inner = (node for function in graph.library.function for node in function.node_def)
    return {node.op for node in (*graph.node, *inner)}


def save(
    model: keras.Layer,
    replacements: Sequence[Replacement],
    endpoints: Mapping[str, tuple[Callable[..., Any], list[Any]]],
    directory: str,
    resources: Sequence[Any] = (),
) -> None:
    """Writes a SavedModel that holds only the variables that its graphs still read.

    Each endpoint is a function and its input signature, and "serve" is the default. They call the
    model within `substituted(replacements)`, which read from any further `resources`.
    """
    root, signatures = tf.Module(), {}
    for name, (function, signature) in endpoints.items():
        signatures[name] = tf.function(function, input_signature=signature, autograph=False)
        setattr(root, name, signatures[name])
    root.resources = [*resources, *_lookups.resources(model)]
    root.tables = [state.served() for state in distribute.external_states(model.weights)]
    with _model.replaceable(model, replacements), kernels.portable():
        traces = [function.get_concrete_function() for function in signatures.values()]
        read = {id(variable): variable for trace in traces for variable in trace.variables}
        root.state = [read[key] for key in read if key not in map(id, resources)]
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, directory, signatures | {"serving_default": root.serve}, options)
