"""What layers keep outside their weights, such as an adapted vocabulary."""

import dataclasses
import itertools
import json
import pathlib
import zlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _packed_file
from weightbook._base import leftovers
from weightbook._compat import keras_layers
from weightbook._packed_file import Asset

# The asset that holds `description`. It belongs to no one layer.
_DESCRIPTION = -1, "description.json"
_LOOKUPS = keras.layers.StringLookup, keras.layers.IntegerLookup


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
    if described := description(model):
        text = json.dumps(described).encode()
        assets.append(Asset(*_DESCRIPTION, True, np.frombuffer(text, np.uint8)))
    return assets


def check(model: keras.Layer, assets: Sequence[Asset], path: str) -> None:
    with_assets = _layers_with_assets(model)
    if any(asset.layer >= len(with_assets) for asset in assets):
        raise ValueError(f"{path} fits another model: it has a vocabulary that has no layer.")
    if (stored := _stored_description(assets)) is None:
        return
    layers = _described_layers(model)
    if [isinstance(x, _LOOKUPS) for x in layers] != [isinstance(x, int) for x in stored]:
        raise ValueError(f"{path} fits another model: it has other lookup or bin layers.")
    filled = [with_assets[asset.layer] for asset in assets if asset.is_file and asset.layer >= 0]
    for layer, saved in zip(layers, stored, strict=True):
        is_restored = _adapts(layer) and (layer in filled or not isinstance(layer, _LOOKUPS))
        if not is_restored and _describe(layer) != saved:
            raise ValueError(
                f"{path} fits another model: {layer.name} has another vocabulary or other bins "
                "there. Create that layer with the arguments that it was saved with."
            )


def restore(model: keras.Layer, assets: Sequence[Asset]) -> None:
    """Call this after the weights are assigned."""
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
    stored = _stored_description(assets) or ()
    for layer, saved in zip(_described_layers(model), stored, strict=False):
        if not isinstance(layer, _LOOKUPS):
            layer.bin_boundaries = saved
        elif _describe(layer) != saved:
            raise ValueError(
                f"Keras cannot read the vocabulary of {layer.name} back, as a token is empty or "
                "has a line break. Pass it to the layer as `vocabulary`, and save the model again."
            )
    refresh(model, bool(assets))


def refresh(model: keras.Layer, has_new_tables: bool = False) -> None:
    """Call this once weights are assigned. `Normalization` computes with copies of its variables.

    Keras's traced functions hold on to such copies, and to lookup tables, so they are made anew.
    """
    before = _statistics(model)
    for layer in _normalizations(model):
        layer.finalize_state()
    if has_new_tables or _statistics(model) != before:
        _forget_traces(model)


def _forget_traces(model: keras.Layer) -> None:
    for each, step in itertools.product(_layers(model), ("train", "test", "predict")):
        if isinstance(each, keras.Model) and getattr(each, f"{step}_function", None):
            getattr(each, f"make_{step}_function")(force=True)


def is_copied(layer: keras.Layer) -> bool:
    """Whether the layer computes with copies of its variables, which a trace holds as constants."""
    return isinstance(layer, keras.layers.Normalization) and not isinstance(layer.mean, _Reading)


def follow_variables(model: keras.Layer) -> None:
    """Makes `Normalization` read its variables, also in Keras's functions and in later traces."""
    layers = [each for each in _normalizations(model) if each.weights and is_copied(each)]
    for layer in layers:
        shape, dtype = tuple(layer.mean.shape), layer.compute_dtype
        for name, variable in ("mean", layer.adapt_mean), ("variance", layer.adapt_variance):
            vars(layer)[name] = _Reading(variable, shape, dtype)
    if layers:
        _forget_traces(model)


@dataclasses.dataclass(frozen=True, eq=False)
class _Reading:
    """Stands for a tensor, and reads a variable whenever it is used as one."""

    variable: keras.Variable
    shape: tuple[int, ...]
    dtype: str

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> tf.Tensor:
        return tf.cast(tf.reshape(self.variable.value, self.shape), dtype or self.dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.__tf_tensor__(), dtype)


def description(model: keras.Layer) -> list[Any]:
    """A checksum of each lookup's vocabulary, and each `Discretization`'s boundaries."""
    return list(map(_describe, _described_layers(model)))


def adapted_layers(model: keras.Layer) -> list[keras.Layer]:
    """Those whose vocabulary or bins are neither in their arguments nor in their variables."""
    return list(filter(_adapts, _described_layers(model)))


def to_bytes(model: keras.Layer) -> bytes:
    """The assets, as a packed file with no weights. It is empty if there are none."""
    if not (assets := collect(model)):
        return b""
    writer = _packed_file.PackedWriter()
    for asset in assets:
        writer.add_asset(asset)
    with leftovers.temporary_folder() as folder:
        path = pathlib.Path(folder, "assets")
        writer.write(str(path))
        return path.read_bytes()


def from_bytes(data: bytes) -> list[Asset]:
    if not data:
        return []
    with leftovers.temporary_folder() as folder:
        (path := pathlib.Path(folder, "assets")).write_bytes(data)
        with _packed_file.open_packed(str(path)) as file:
            return file.assets()


def _normalizations(model: keras.Layer) -> list[keras.layers.Normalization]:
    return [x for x in _layers(model) if isinstance(x, keras.layers.Normalization) and x.built]


def _statistics(model: keras.Layer) -> list[bytes]:
    return [np.array([x.mean, x.variance]).tobytes() for x in _normalizations(model)]


def _stored_description(assets: Sequence[Asset]) -> list[Any] | None:
    found = (asset for asset in assets if (asset.layer, asset.name) == _DESCRIPTION)
    return next((json.loads(asset.data.tobytes()) for asset in found), None)


def _describe(layer: keras.Layer) -> Any:
    if isinstance(layer, _LOOKUPS):
        return zlib.crc32(json.dumps(list(map(str, layer.get_vocabulary()))).encode())
    return None if layer.bin_boundaries is None else list(map(float, layer.bin_boundaries))


def _adapts(layer: keras.Layer) -> bool:
    return layer.input_vocabulary is None if isinstance(layer, _LOOKUPS) else bool(layer.num_bins)


def _described_layers(model: keras.Layer) -> list[keras.Layer]:
    kinds = *_LOOKUPS, keras.layers.Discretization
    return [layer for layer in _layers(model, with_detached=False) if isinstance(layer, kinds)]


def _layers_with_assets(model: keras.Layer, with_detached: bool = True) -> list[keras.Layer]:
    # The class is asked, since a layer with hints has that method only to write those.
    return [x for x in _layers(model, with_detached) if hasattr(type(x), "save_assets")]


def _layers(model: keras.Layer, with_detached: bool = True) -> list[keras.Layer]:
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
    return list(found.values())


def _is_detached(layer: keras.Layer, parent: keras.Layer) -> bool:
    """Keras still lists a keras-hub task's replaced preprocessor, but does not rebuild it."""
    is_preprocessor = any(cls.__name__ == "Preprocessor" for cls in type(layer).__mro__)
    return is_preprocessor and getattr(parent, "preprocessor", layer) is not layer
