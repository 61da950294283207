"""What layers keep outside their weights, such as an adapted vocabulary."""

import pathlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from weightbook._base import leftovers
from weightbook._codebooks import Asset
from weightbook._compat import keras_layers


def collect(model: keras.Layer) -> list[Asset]:
    assets = []
    for i, layer in enumerate(_layers_with_assets(model, with_detached=False)):
        with leftovers.temporary_folder() as folder:
            type(layer).save_assets(layer, folder)
            for file in sorted(p for p in pathlib.Path(folder).rglob("*") if p.is_file()):
                name = file.relative_to(folder).as_posix()
                assets.append(Asset(i, name, True, np.fromfile(file, np.uint8)))
        arrays: dict[str, Any] = {}
        # A layer with no variables can still save arrays this way, such as its IDF weights.
        if not keras_layers.own_variables(layer):
            layer.save_own_variables(arrays)
        assets += [Asset(i, name, False, np.asarray(array)) for name, array in arrays.items()]
    return assets


def check(model: keras.Layer, assets: Sequence[Asset], path: str) -> None:
    if any(asset.layer >= len(_layers_with_assets(model)) for asset in assets):
        raise ValueError(f"{path} fits another model: it has a vocabulary that has no layer.")


def restore(model: keras.Layer, assets: Sequence[Asset]) -> None:
    for i, layer in enumerate(_layers_with_assets(model)):
        own = [asset for asset in assets if asset.layer == i]
        if arrays := {asset.name: asset.data for asset in own if not asset.is_file}:
            layer.load_own_variables(arrays)
        if files := [asset for asset in own if asset.is_file]:
            with leftovers.temporary_folder() as folder:
                for asset in files:
                    path = pathlib.Path(folder, asset.name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    asset.data.tofile(path)
                layer.load_assets(folder)


def _layers_with_assets(model: keras.Layer, with_detached: bool = True) -> list[keras.Layer]:
    # Depth first, so that wrappers do not change the order.
    found, stack = {}, [model]
    while stack:
        layer = stack.pop()
        if id(layer) not in found:
            found[id(layer)] = layer
            sublayers = keras_layers.sublayers(layer)
            held = [each for each in sublayers if not _is_detached(each, layer)]
            detached = [each for each in sublayers if with_detached and _is_detached(each, layer)]
            stack.extend(reversed(held + detached))
    # The class is asked, since a layer with hints has that method only to write those.
    return [layer for layer in found.values() if hasattr(type(layer), "save_assets")]


def _is_detached(layer: keras.Layer, parent: keras.Layer) -> bool:
    """Keras still lists a keras-hub task's replaced preprocessor, but does not rebuild it."""
    is_preprocessor = any(cls.__name__ == "Preprocessor" for cls in type(layer).__mro__)
    return is_preprocessor and getattr(parent, "preprocessor", layer) is not layer
