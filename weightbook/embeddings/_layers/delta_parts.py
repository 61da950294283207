"""Finds a server's weights in a delta. It may be only a part of the model, such as a tower."""

from collections.abc import Sequence
from typing import Any

import keras

from weightbook import _model
from weightbook._compat import keras_layers
from weightbook.embeddings._layers.base import BaseEmbedding
from weightbook.embeddings._storage.delta_files import Manifest
from weightbook.embeddings._table import names


def parts(model: keras.Layer, tables: list[BaseEmbedding]) -> dict[str, Any]:
    """For each layer within the model that holds tables: its name, and those tables' positions."""
    found, positions = {}, {id(table): i for i, table in enumerate(tables)}
    for key, layer in _model.layers_by_key(model).items():
        held = [positions[id(x)] for x in _model.layers(layer)[1:] if id(x) in positions]
        if key and held:
            found[f"{key}/"] = {"name": layer.name, "tables": sorted(held)}
    return found


def sources(model: keras.Layer) -> dict[str, list[str]]:
    """For each layer with weights in a functional model, the nearest such layers that feed it."""
    if _model.symbolic_inputs(model) is None:
        return {}
    keys = {id(x): key for key, x in _model.layers_by_key(model).items() if key and x.weights}
    found: dict[str, set[str]] = {}
    seen, unvisited = set(), [(tensor, "") for tensor in _model.unwrapped(model).outputs]
    while unvisited:
        tensor, reader = unvisited.pop()
        if (id(tensor), reader) not in seen:
            seen.add((id(tensor), reader))
            operation, call, _ = keras_layers.source_of(tensor)
            if key := keys.get(id(_model.unwrapped(operation))):
                found.setdefault(reader, set()).add(key)
                found.setdefault(reader := key, set())
            unvisited += [(x, reader) for x in keras_layers.inputs_of_call(operation, call)]
    return {key: sorted(each) for key, each in found.items() if key}


def part_of(model: keras.Layer, ours: list[str], tables: list[int], manifest: Manifest) -> str:
    """How the delta's keys start for this model, if it is surely one within the saved model.

    `ours` are the keys of its weights, and `tables` the positions of its tables in the delta.
    """

    def fits(part: str) -> bool:
        theirs = [key for key in manifest.weights if key.startswith(part)]
        has_same_tables = manifest.parts[part]["tables"] == sorted(tables)
        return has_same_tables and len(pairs(ours, theirs, part)) == len(ours) == len(theirs)

    fitting = list(filter(fits, manifest.parts))
    named = [key for key in fitting if manifest.parts[key]["name"] == model.name]
    is_whole = len(tables) == len(manifest.tables) and len(ours) == len(manifest.weights)
    return (named or fitting)[0] if len(named or fitting) == 1 and not is_whole else ""


def lacking(weights: Sequence[str], tables: list[int], manifest: Manifest) -> list[str]:
    """The delta's weights and tables that feed these `weights`, and that a server lacks."""
    absent = sorted(set(manifest.weights) - set(weights))
    absent += [name for i, name in enumerate(manifest.tables) if i not in tables]
    absent += [key for key, part in manifest.parts.items() if not set(part["tables"]) <= {*tables}]
    if weights and not manifest.sources:  # Without a graph, any layer may feed any other.
        return absent
    needed = {x for key in weights for x in manifest.sources.get(key.partition("/")[0], ())}
    return [key for key in absent if key.partition("/")[0] in needed]


def pairs(ours: Sequence[str], theirs: Sequence[str], part: str) -> dict[str, str]:
    """Pairs keys by the names that were given, and in order among equally many made-up ones."""
    groups: dict[str, tuple[list[str], list[str]]] = {}
    for key in ours:
        groups.setdefault(names.as_given(key), ([], []))[0].append(key)
    for key in (key for key in theirs if key.startswith(part)):
        groups.setdefault(names.as_given(key.removeprefix(part)), ([], []))[1].append(key)
    return {k: v for a, b in groups.values() if len(a) == len(b) for k, v in zip(a, b, strict=True)}
