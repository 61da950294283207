"""What a delta says of a model besides its rows, and whether a server agrees with that."""

import gc
import json
import re
import zlib
from typing import Any

import keras
import numpy as np

from weightbook import _assets, _model
from weightbook.embeddings._layers import base, delta_parts
from weightbook.embeddings._layers.base import BaseEmbedding
from weightbook.embeddings._storage import checks
from weightbook.embeddings._storage.delta_files import Reader
from weightbook.embeddings._table import names

# The arguments of Keras's layers that play no part in inference.
_IGNORED = re.compile(
    r"name|trainable|dtype|seed|rate|momentum|synchronized|unroll|vocabulary.*|bin_boundaries"
    r"|(.*_)?(initializer|regularizer|constraint|dropout)"
)
_TABLE_ARGUMENTS = "combiner", "padding_id"


def ordinary_weights(model: keras.Layer) -> list[_model.Weight]:
    """In an order that does not depend on the names that Keras has made up."""
    weights = (w for w in _model.weights(model) if not isinstance(w.layer, BaseEmbedding))
    return sorted(weights, key=lambda weight: names.as_given(weight.key))


def served_values(weight: _model.Weight) -> np.ndarray:
    transform = weight.transform
    return np.asarray(transform.final_values()) if transform else weight.values()


def settings(model: keras.Layer) -> dict[str, dict[str, Any]]:
    """By their keys, what decides the outputs of Keras's layers besides their weights."""
    found = {}
    for key, layer in _model.layers_by_key(model).items():
        is_input = isinstance(layer, keras.layers.InputLayer)
        if key and _model.is_stock(type(layer)) and not (is_input or _model.is_graph(layer)):
            config = {} if isinstance(layer, keras.layers.Lambda) else layer.get_config()
            own = {n: x for n, x in config.items() if _is_plain(x) and not _IGNORED.fullmatch(n)}
            own["vocabulary"] = zlib.crc32(json.dumps(_assets.description(layer)).encode())
            found[key] = json.loads(json.dumps({"class": type(layer).__name__, **own}))
    return dict(sorted(found.items(), key=lambda item: names.as_given(item[0])))


def table_settings(layer: BaseEmbedding) -> dict[str, Any]:
    initial = {name: getattr(layer.initial, name) for name in ("kind", "offset", "scale")}
    return {name: getattr(layer, name) for name in _TABLE_ARGUMENTS} | {"initializer": initial}


def check_settings(ours: dict[str, Any], theirs: dict[str, Any], what: str, path: str) -> None:
    # Another version of Keras may have other arguments.
    for name in (name for name in ours if name in theirs and ours[name] != theirs[name]):
        values = "" if name == "vocabulary" else f": {theirs[name]!r}, and not {ours[name]!r}"
        raise ValueError(
            f"In {path}, {what} has another {name}{values}. Nothing was changed; make the layer as "
            "the trainer has it, or load the trainer's .keras file."
        )


def checked(weight: _model.Weight, values: np.ndarray, source: str) -> np.ndarray:
    # A constant may be infinite on purpose, as a mask is.
    is_float = keras.backend.is_float_dtype(weight.variable.dtype)
    if is_float and (weight.variable.trainable or np.isnan(values).any()):
        checks.check_finite(values, f"{weight.key} of {source}")
    return values


def weight_updates(
    reader: Reader, model: keras.Layer, tables: list[BaseEmbedding], positions: list[int]
) -> list[tuple[keras.Variable, np.ndarray]]:
    """Each ordinary weight with its new values. `positions` are the tables' in the delta."""

    def refusal(problem: str) -> ValueError:
        return ValueError(
            f"{reader.path} {problem}. Nothing was changed; apply it to a model like the one that "
            "was saved. For a part of that, give its layers the same names in both."
        )

    manifest, weights, updates = reader.manifest, ordinary_weights(model), []
    ours, numbers = [w.key for w in weights], {key: i for i, key in enumerate(manifest.weights)}
    part = delta_parts.part_of(model, ours, positions, manifest)
    pairs = delta_parts.pairs(ours, manifest.weights, part)
    for weight in weights:
        key, shape = names.as_given(weight.key), weight.shape
        if weight.key not in pairs:
            raise refusal(f"has nothing that is surely the same as {key} of {model.name}")
        if (values := reader.weight(numbers[pairs[weight.key]])).shape != shape:
            raise refusal(f"has {key} of shape {values.shape} where {model.name} has {shape}")
        updates.append((weight.variable, checked(weight, values, reader.path)))
    if not part and (lacking := delta_parts.lacking([*pairs.values()], positions, manifest)):
        raise refusal(f"is from a model that also needs {lacking[0]!r}, which {model.name} lacks")
    # A server may have layers without weights that the trainer lacks, and the other way round.
    own = settings(model)
    for our, their in delta_parts.pairs(list(own), list(manifest.layers), part).items():
        check_settings(own[our], manifest.layers[their], our, reader.path)
    for weight, (old, new) in zip(weights, updates, strict=True):
        if _assets.is_copied(weight.layer) and not np.array_equal(old, new):
            _follow_statistics(
                model, tables, f"{reader.path} has other statistics for {weight.key}"
            )
    return updates


def is_traced(tables: list[BaseEmbedding]) -> bool:
    return any(not called.isdisjoint(tables) for called in list(base.tables_by_graph.values()))


def _follow_statistics(model: keras.Layer, tables: list[BaseEmbedding], problem: str) -> None:
    """Keras's own functions are traced anew, but those of the user hold the old statistics."""
    gc.collect()
    if is_traced(tables):
        raise ValueError(
            f"{problem}, and a tf.function has been traced with the old ones. Nothing was changed; "
            "apply the first delta before tracing, and the function will follow all later ones."
        )
    _assets.follow_variables(model)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)
