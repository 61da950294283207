"""Digests of the weights, the metrics and the data, so that stale state is not resumed."""

import contextlib
import hashlib
import json
import zlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _assets
from weightbook._base import names
from weightbook._compat import keras_training
from weightbook.distribute._cluster.external_state import StandIn


def of_model(model: keras.Model) -> dict[str, str]:
    weights = [_describe_weight(v) for v in model.weights if not _is_derived(v)]
    return {"weights": _digest(weights), "vocabularies": _digest(_assets.description(model))}


def of_statistics(model: keras.Model) -> str:
    """Of the weights of `Normalization`, which a trace holds as constants."""
    layers = keras_training.layers_in(model)
    norms = [layer for layer in layers if isinstance(layer, keras.layers.Normalization)]
    return _digest([_describe_weight(v) for layer in norms for v in layer.weights])


def of_task(metrics: Any, dataset: tf.data.Dataset) -> dict[str, str]:
    """The data's digest covers its shapes, types and length, but not its values."""
    specs = tf.nest.flatten(dataset.element_spec)
    data = [[str(spec.shape), spec.dtype.name] for spec in specs if hasattr(spec, "shape")]
    return {
        "metrics": _digest(keras.tree.map_structure(_describe_metric, metrics)),
        "data": _digest([data, int(dataset.cardinality())]),
    }


def _digest(description: Any) -> str:
    text = json.dumps(description, sort_keys=True, default=_as_json)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _is_derived(variable: keras.Variable) -> bool:
    """Cluster indices follow from the other weights. An export updates them, to no effect here."""
    return variable.synchronization == "on_read"


def _describe_weight(variable: keras.Variable) -> list[Any]:
    if isinstance(variable, StandIn):
        return [variable.state.checksum()]
    values = np.asarray(tf.convert_to_tensor(variable))
    if values.dtype == object:
        values = tf.fingerprint(values.reshape(1, -1)).numpy()
    return [values.shape, zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)]


def _describe_metric(metric: Any) -> Any:
    if not isinstance(metric, keras.Metric | keras.Loss):
        return metric
    # A subclass may leave its own options out of its config.
    simple = bool | int | float | str
    options = {k: v for k, v in vars(metric).items() if isinstance(v, simple) and k[0] != "_"}
    with contextlib.suppress(NotImplementedError, TypeError, ValueError):
        options |= metric.get_config()
    # A name that Keras made up ends in a count of instances, which differs after a restart.
    name = names.unnumbered(metric.name)
    made_up = name.replace("_", "") == type(metric).__name__.lower()
    return [type(metric).__name__, options | {"name": name if made_up else metric.name}]


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return getattr(value, "__qualname__", type(value).__name__)
