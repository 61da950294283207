"""Pairs the ordinary weights and layers of a server with those of the model in a delta."""

import json
import re
import zlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from weightbook import _assets, _model
from weightbook.embeddings._layers.base import BaseEmbedding
from weightbook.embeddings._storage.delta_files import Manifest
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
    transform = _model.source_of(weight.variable)
    return np.asarray(transform.final_values()) if transform else _model.values_of(weight.variable)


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
    initial = {name: x for name, x in vars(layer.initial).items() if name != "seed"}
    return {name: getattr(layer, name) for name in _TABLE_ARGUMENTS} | {"initializer": initial}


def check_settings(ours: dict[str, Any], theirs: dict[str, Any], what: str, path: str) -> None:
    # Another version of Keras may have other arguments.
    for name in (name for name in ours if name in theirs and ours[name] != theirs[name]):
        values = "" if name == "vocabulary" else f": {theirs[name]!r}, and not {ours[name]!r}"
        raise ValueError(
            f"In {path}, {what} has another {name}{values}. Nothing was changed; make the layer as "
            "the trainer has it, or load the trainer's .keras file."
        )


def parts(model: keras.Layer, tables: list[BaseEmbedding]) -> dict[str, Any]:
    """For each layer within the model that holds tables: its name, and those tables' positions."""
    found, positions = {}, {id(table): i for i, table in enumerate(tables)}
    for key, layer in _model.layers_by_key(model).items():
        held = [positions[id(x)] for x in _model.layers(layer)[1:] if id(x) in positions]
        if key and held:
            found[f"{key}/"] = {"name": layer.name, "tables": sorted(held)}
    return found


def part_of(model: keras.Layer, ours: list[str], tables: list[int], manifest: Manifest) -> str:
    """How the delta's keys start for this model, if it is surely one within the saved model.

    `ours` are the keys of its weights, and `tables` the positions of its tables in the delta.
    """
    fitting = [
        key
        for key, part in manifest.parts.items()
        if part["tables"] == sorted(tables) and len(pairs(ours, manifest.weights, key)) == len(ours)
    ]
    named = [key for key in fitting if manifest.parts[key]["name"] == model.name]
    is_whole = len(tables) == len(manifest.tables) and len(ours) == len(manifest.weights)
    return (named or fitting)[0] if len(named or fitting) == 1 and not is_whole else ""


def pairs(ours: Sequence[str], theirs: Sequence[str], part: str) -> dict[str, str]:
    """Pairs keys by the names that were given, and in order among equally many made-up ones."""
    groups: dict[str, tuple[list[str], list[str]]] = {}
    for key in ours:
        groups.setdefault(names.as_given(key), ([], []))[0].append(key)
    for key in (key for key in theirs if key.startswith(part)):
        groups.setdefault(names.as_given(key.removeprefix(part)), ([], []))[1].append(key)
    return {k: v for a, b in groups.values() if len(a) == len(b) for k, v in zip(a, b, strict=True)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)
