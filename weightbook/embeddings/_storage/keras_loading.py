"""Makes `load_weights` and `set_weights` match a model's tables by name.

Keras hands each layer what was stored in its place, and tells it nothing of the other layers. So
these two methods are wrapped, to compare all the names before anything is loaded.
"""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import keras
import numpy as np

from weightbook import _model
from weightbook.embeddings._storage import keras_files, matching, schema
from weightbook.embeddings._storage.labels import Label, Labelled
from weightbook.embeddings._storage.state import tables_of

# A header is far smaller. This keeps a damaged file from claiming a huge one.
_MAX_HEADER_BYTES = 2**16


def load_weights(
    original: Any, model: keras.Model, filepath: Any, skip_mismatch: bool = False, **options: Any
) -> Any:
    tables: list[Any] = tables_of(model)
    clustered, path = [x for x in _model.layers(model) if isinstance(x, Labelled)], str(filepath)
    if not (tables or clustered):
        return original(model, filepath, skip_mismatch, **options)
    try:
        stored, labelled = _names_in_file(path)
    except ValueError:  # Keras will say what is wrong with the file.
        return original(model, filepath, skip_mismatch, **options)
    if labelled:  # The clustered tables of an earlier release have no names.
        tables, stored = tables + clustered, stored + labelled
    if not (skip_mismatch or options.get("objects_to_skip")):
        matching.match_all([table.name for table in tables], stored, path)
    with matching.redirecting(tables, stored):
        return original(model, filepath, skip_mismatch, **options)


def set_weights(original: Any, layer: keras.Layer, weights: Sequence[Any]) -> Any:
    if not (tables := tables_of(layer)):
        return original(layer, weights)
    stored = []
    for array in weights:
        if getattr(array, "dtype", None) == np.uint8 and np.ndim(array) == 1:
            with contextlib.suppress(ValueError):  # It may be an ordinary weight.
                stored.append(keras_files.from_bytes(np.asarray(array), "").header.name)
    # Otherwise one of the arrays is damaged, and its table will raise a clearer error.
    if len(stored) >= len(tables) or len(weights) != len(layer.weights):
        matching.match_all([table.name for table in tables], stored, "the list of weights")
    with matching.redirecting(tables, stored):
        return original(layer, weights)


def _names_in_file(path: str) -> tuple[list[str], list[str]]:
    """The names of a file's dynamic tables, and those of its clustered ones."""
    dynamic, clustered = [], []

    def visit(name: str, item: Any) -> None:
        if not name.endswith(("vars/header", "vars/label")) or not isinstance(item, h5py.Dataset):
            return
        if item.nbytes > _MAX_HEADER_BYTES or item.external or item.is_virtual:
            return
        if name.endswith("header"):
            dynamic.append(schema.parse_header(item[()].tobytes(), path)[0].name)
        elif label := Label.parse(item[()].tobytes().decode(errors="replace")):
            clustered.append(label.name)

    with schema.reporting_damage(path, OSError, RuntimeError, zipfile.BadZipFile):
        for source in _hdf5_files(path):
            with h5py.File(source, "r") as file:
                file.visititems(visit)
    return dynamic, clustered


def _hdf5_files(path: str) -> Iterator[Any]:
    if path.endswith(".weights.h5"):
        yield path
    elif path.endswith(".weights.json"):
        with open(path, "rb") as index:
            shards = keras.tree.flatten(json.load(index)["weight_map"])
        for name in dict.fromkeys(shards):
            yield os.path.join(os.path.dirname(path), os.path.basename(name))
    else:
        with zipfile.ZipFile(path) as archive, archive.open("model.weights.h5") as member:
            yield member
