"""Traces a model's inference with other tensors in place of its weights, and saves that."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook import (
    _codebooks,
    _data,
    _model,
    _stacking,
    _transforms,
    _wrappers,
)
from weightbook._base import flags
from weightbook._transforms import Replacement, substitution
from weightbook.distribute._cluster.external_state import external_states
from weightbook.embeddings import ClusteredEmbedding
from weightbook.export import _lookups, _ragged_inputs, _reading

_FIXED_AT_INFERENCE = keras.layers.BatchNormalization, ClusteredEmbedding


def constant(item: _reading.ModelWeight) -> Replacement:
    """Puts the weight's values into the graph itself."""
    return Replacement(item.weight, lambda: tf.constant(_codebooks.dense(item.content)))


def endpoints_of(
    model: keras.Layer, input_signature: Any, endpoints: Any, default: str
) -> dict[str, tuple[Callable[..., Any], list[Any], keras.Layer]]:
    """Each one's function and signature, and the layer that it calls. `default` names the model."""
    if endpoints is None:
        endpoints = {default: (model, input_signature)}
    elif input_signature is not None:
        raise ValueError(
            "Give input_signature or endpoints. An endpoint can have its own signature."
        )
    if not isinstance(endpoints, Mapping) or not endpoints:
        raise ValueError(f"endpoints must be a dict of models or functions; got {endpoints!r}.")
    found: dict[str, tuple[Callable[..., Any], list[Any], keras.Layer]] = {}
    for name, given in endpoints.items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
            raise ValueError(
                f"An endpoint's name must be letters, digits and underscores; got {name!r}."
            )
        function, signature = (
            given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        )
        signature = getattr(function, "input_signature", None) if signature is None else signature
        if isinstance(function, keras.Layer):
            call = functools.partial(function, training=False)
            found[name] = call, _data.signature_of(function, signature), function
        elif callable(function) and signature is not None:
            # A tf.function would replay a trace that has the weights in it.
            plain: Any = getattr(function, "python_function", function)
            found[name] = plain, _data.signature_of(model, signature), keras.Layer(name=name)
        else:
            raise ValueError(
                f"The endpoint {name} must be a model, or a pair of a function and its input "
                f"signature; got {given!r}."
            )
    return found


def check_own_weights(model: keras.Layer, endpoint: str, trace: Any) -> None:
    """An endpoint that reads another model's weights would be exported uncompressed."""
    own = {id(substitution.latent(variable)) for variable in model.variables}
    if other := [v.name for v in trace.variables if id(v) not in own and v.trainable]:
        raise ValueError(
            f"The endpoint {endpoint} reads {other[0]}, which is no weight of {model.name}. Take "
            "its layers from the model that you export: compress and cluster_weights return a copy."
        )


def read_only(
    model: keras.Layer, calls: Sequence[tuple[Callable[..., Any], list[Any]]], warn: bool = True
) -> Iterator[_reading.ModelWeight]:
    """The weights that these functions surely leave as they are. Any other must stay a variable."""
    inner = (layer for layer in _model.layers(model) if not isinstance(layer, _wrappers.Wrapper))
    # A custom layer may write even to its kernel, as one that masks it does.
    is_stock = all(_model.is_stock(type(layer)) for layer in inner)
    written = set() if is_stock else _data.written_in_calls(model, calls)
    for item in _reading.read(model, warn):
        layer = item.weight.layer
        is_fixed = isinstance(layer, _FIXED_AT_INFERENCE) or layer.quantization_mode
        is_trained = _stacking.classify(item.weight)[0] < _model.Tier.STATE
        if item.transform or ((is_fixed or is_trained) and id(item.weight.variable) not in written):
            yield item


def op_types(trace: Any, counts: Callable[[Any], bool] = bool) -> set[str]:
    """Of a traced function, and of those that it calls."""
    graph = trace.graph.as_graph_def()
    inner = (node for function in graph.library.function for node in function.node_def)
    return {node.op for node in (*graph.node, *inner) if counts(node)}


def save(
    model: keras.Layer,
    replacements: Sequence[Replacement],
    endpoints: Mapping[str, tuple[Callable[..., Any], list[Any]]],
    directory: str,
    resources: Sequence[Any] = (),
    input_names: Mapping[str, list[str]] | None = None,
) -> None:
    """Writes a SavedModel that holds only the variables that its graphs still read.

    Each endpoint is a function and its input signature, and the first is the default. They call the
    model within `substituted(replacements)`, which read from any further `resources`. An
    endpoint's `input_names` name the parts of its ragged inputs.
    """
    root, signatures = tf.Module(), {}
    for name, (function, signature) in endpoints.items():
        signatures[name] = tf.function(function, input_signature=signature, autograph=False)
        if name in ("resources", "tables", "state", "signatures") or hasattr(root, name):
            raise ValueError(f"A SavedModel cannot have an endpoint named {name}. Choose another.")
        setattr(root, name, signatures[name])
    root.resources = [*resources, *_lookups.resources(model)]
    root.tables = [state.served() for state in external_states(model.weights)]
    with _transforms.replaceable(model, replacements), flags.portable():
        traces = [function.get_concrete_function() for function in signatures.values()]
        for name, trace in zip(signatures, traces, strict=True):
            if name not in ("serve", "serve_raw"):
                check_own_weights(model, name, trace)
        read = {id(variable): variable for trace in traces for variable in trace.variables}
        root.state = [read[key] for key in read if key not in map(id, resources)]
        for name, own in (input_names or {}).items():
            signatures[name] = _ragged_inputs.with_named_parts(
                signatures[name], endpoints[name][1], own
            )
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        default = {"serving_default": next(iter(signatures.values()))}
        tf.saved_model.save(root, directory, default | signatures, options)
