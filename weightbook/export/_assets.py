"""What layers keep outside their weights, such as an adapted vocabulary."""

import dataclasses
import pathlib
import tempfile
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from weightbook import _model
from weightbook._compat import keras_layers


@dataclasses.dataclass(frozen=True)
class Asset:
    """A file or an array. `layer` counts, depth first, the layers that can have assets."""

    layer: int
    name: str
    is_file: bool
    data: np.ndarray


def collect(model: keras.Layer) -> list[Asset]:
    assets = []
    for i, layer in enumerate(layers_with_assets(model)):
        with tempfile.TemporaryDirectory() as folder:
            layer.save_assets(folder)
            for file in sorted(p for p in pathlib.Path(folder).rglob("*") if p.is_file()):
                name = file.relative_to(folder).as_posix()
                assets.append(Asset(i, name, True, np.fromfile(file, np.uint8)))
        arrays: dict[str, Any] = {}
        if not keras_layers.own_variables(layer):
            layer.save_own_variables(arrays)
        assets += [Asset(i, name, False, np.asarray(array)) for name, array in arrays.items()]
    return assets


def restore(model: keras.Layer, assets: Sequence[Asset]) -> None:
    for i, layer in enumerate(layers_with_assets(model)):
        own = [asset for asset in assets if asset.layer == i]
        if arrays := {asset.name: asset.data for asset in own if not asset.is_file}:
            layer.load_own_variables(arrays)
        if files := [asset for asset in own if asset.is_file]:
            with tempfile.TemporaryDirectory() as folder:
                for asset in files:
                    path = pathlib.Path(folder, asset.name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    asset.data.tofile(path)
                layer.load_assets(folder)


def is_plain_name(name: str) -> bool:
    """Whether a file of this name stays inside the folder that it is written to."""
    parts = name.split("/")
    return all(part.strip(". ") and not set(part) & set("\\:\0") for part in parts)


def layers_with_assets(model: keras.Layer) -> list[keras.Layer]:
    # Depth first, so that wrappers do not change the order.
    found, stack = {}, [model]
    while stack:
        layer = stack.pop()
        if id(layer) not in found:
            found[id(layer)] = layer
            stack.extend(reversed(keras_layers.sublayers(layer)))
    # A clustered model answers for the model inside it, which is in the list too.
    plain = (layer for layer in found.values() if not isinstance(layer, _model.Transparent))
    return [layer for layer in plain if hasattr(layer, "save_assets")]
