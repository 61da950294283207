"""Traces a model's inference with other tensors in place of its weights, and saves that."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook import _data, _model, _stacking, _transforms, _wrappers
from weightbook._base import flags
from weightbook._transforms import Replacement, substitution
from weightbook.distribute._cluster.external_state import external_states
from weightbook.embeddings import ClusteredEmbedding
from weightbook.export import _lookups, _ragged_inputs, _reading
from weightbook.export._endpoints import Endpoint

_FIXED_AT_INFERENCE = keras.layers.BatchNormalization, ClusteredEmbedding


def check_own_weights(model: keras.Layer, name: str, endpoint: Endpoint, trace: Any) -> None:
    """An endpoint that reads another model's weights would be exported uncompressed."""
    if endpoint.model is model:
        return
    own = {id(substitution.latent(variable)) for variable in model.variables}
    if others := [v.name for v in trace.variables if id(v) not in own and v.trainable]:
        raise ValueError(
            f"The endpoint {name} reads {others[0]}, which is no weight of {model.name}. Take "
            "its layers from the model that you export: compress and cluster_weights return a copy."
        )


def read_only(
    model: keras.Layer, endpoints: Iterable[Endpoint], warn: bool = True, drops_zeros: bool = False
) -> Iterator[_reading.ModelWeight]:
    """The weights that these endpoints surely leave as they are. Any other must stay a variable."""
    inner = (layer for layer in _model.layers(model) if not isinstance(layer, _wrappers.Wrapper))
    # A custom layer may write even to its kernel, as one that masks it does.
    is_stock = all(_model.is_stock(type(layer)) for layer in inner)
    calls = [(each.function, each.signature) for each in endpoints]
    written = set() if is_stock else _data.written_in_calls(model, calls)
    for item in _reading.read(model, warn, drops_zeros):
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
    endpoints: Mapping[str, Endpoint],
    directory: str,
    replacements: Sequence[Replacement] = (),
    resources: Sequence[Any] = (),
) -> None:
    """Writes a SavedModel that holds only the variables that its graphs still read.

    The first endpoint is the default. In all of them the weights read as their `replacements`,
    which read from any further `resources`.
    """
    root, signatures, variables = tf.Module(), {}, dict[int, Any]()
    for name, endpoint in endpoints.items():
        if name in ("resources", "tables", "state", "signatures") or hasattr(root, name):
            raise ValueError(f"A SavedModel cannot have an endpoint named {name}. Choose another.")
        setattr(root, name, _with_replacements(endpoint, replacements))
    root.resources = [*resources, *_lookups.resources(model)]
    root.tables = [state.served() for state in external_states(model.weights)]
    with _transforms.replaceable(model, replacements), flags.portable():
        for name, endpoint in endpoints.items():
            trace = getattr(root, name).get_concrete_function()
            check_own_weights(model, name, endpoint, trace)
            variables |= {id(variable): variable for variable in trace.variables}
            signatures[name] = _ragged_inputs.with_named_parts(getattr(root, name), endpoint)
        root.state = [variables[key] for key in variables if key not in map(id, resources)]
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        default = {"serving_default": next(iter(signatures.values()))}
        tf.saved_model.save(root, directory, default | signatures, options)


def _with_replacements(endpoint: Endpoint, replacements: Sequence[Replacement]) -> Any:
    def serve(*inputs: Any) -> Any:
        with substitution.substituted(replacements):
            return endpoint.function(*inputs)

    return tf.function(serve, input_signature=endpoint.signature, autograph=False)
