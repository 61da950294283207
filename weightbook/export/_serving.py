"""Traces a model's inference with other tensors in place of its weights, and saves that."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook import _codebooks, _model, clustering, distribute, kernels
from weightbook._model import Replacement
from weightbook.export import _lookups, _reading


def constant(item: _reading.ModelWeight) -> Replacement:
    """Puts the weight's values into the graph itself."""
    return Replacement(item.weight, lambda: tf.constant(_codebooks.dense(item.content)))


def is_read_only(item: _reading.ModelWeight) -> bool:
    """Whether inference surely leaves this weight as it is."""
    is_norm = isinstance(item.weight.layer, keras.layers.BatchNormalization)
    is_trained = clustering.classify(item.weight)[0] < _model.Tier.STATE
    return bool(item.clustered) or is_norm or is_trained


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
