"""Keras 2's .h5 file. It has one flat list of weights for each of the outermost model's layers."""

import itertools
from typing import Any

import h5py
import keras

from weightbook._compat import keras_layers
from weightbook._loading.keras_2 import configs, weights
from weightbook._loading.keras_2.building import Builder
from weightbook._loading.keras_2.refusals import Refusal, blaming


def load(path: str) -> keras.Model | None:
    """It is None if the file is for Keras 3 to open."""
    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise Refusal("it holds only weights. Save the whole model with model.save.")
        if not _text(file.attrs.get("keras_version", "")).startswith("2."):
            return None
        return _model(configs.decode(file.attrs["model_config"]), contents(file))


def _model(config: configs.Config, items: dict[str, Any]) -> keras.Model:
    for item in configs.normalizations(config):
        if item["config"]["axis"] == [-1] and (stored := _arrays(items, item["config"]["name"])):
            item["build_config"] = {"input_shape": stored[0].shape}
    built = Builder(config)
    for item, layer in itertools.chain(*built.members.values()):
        if isinstance(layer, weights.LOOKUPS) and not item["config"].get("vocabulary"):
            raise Refusal(f"{layer.name} has no vocabulary. Save the model as .keras.")
    for item, layer in built.members[id(built.model)]:
        with blaming(layer.name, item["class_name"]):
            arrays = _arrays(items, item["config"]["name"])
            if weights.is_adapted(layer):
                weights.set_summary(layer, arrays)
            elif not isinstance(layer, weights.LOOKUPS):  # Only a config can have a vocabulary.
                trainable, others = _listed(layer, built, True)
                weights.assign(list({id(v): v for v in trainable + others}.values()), arrays)
    return built.finished()


def _arrays(items: dict[str, Any], layer_name: str) -> list[h5py.Dataset]:
    group = items.get(path := f"model_weights/{layer_name}")
    names = [] if group is None else _names(group)
    for name in names:
        if f"{path}/{name}" not in items:
            raise Refusal(f"its weight {name} is not in the file. Save the model again.")
    return [items[f"{path}/{name}"] for name in names]


def contents(file: h5py.File) -> dict[str, Any]:
    """The groups and arrays by path, without any that would be read from another file."""
    items: dict[str, Any] = {}
    file.visititems(items.__setitem__)  # This follows no link.
    return {
        path: item
        for path, item in items.items()
        if not (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual))
    }


def _names(group: h5py.Group) -> list[str]:
    """A long list is cut into several attributes."""
    keys = itertools.takewhile(group.attrs.__contains__, map("weight_names{}".format, range(2**16)))
    return [_text(name) for key in ["weight_names", *keys] for name in group.attrs.get(key, ())]


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _listed(layer: keras.Layer, built: Builder, is_trainable: bool) -> tuple[list[Any], list[Any]]:
    """Keras 2's `trainable_weights` and `non_trainable_weights`, which is the file's order."""
    is_trainable = built.trainable.get(id(layer), is_trainable)
    own = keras_layers.own_variables(layer)
    state = [v for v in own if keras_layers.is_state(layer, v)]
    learned = own[: len(own) - len(state)]
    parts = [(learned, state) if is_trainable else ([], own)]
    below = [each for _, each in built.members.get(id(layer), ())] or keras_layers.sublayers(layer)
    parts += [_listed(each, built, is_trainable) for each in below]
    if isinstance(layer, keras.Model):  # It lists its own weights last.
        parts.append(parts.pop(0))
    trainable, others = ([v for part in parts for v in part[i]] for i in (0, 1))
    return (trainable, others) if is_trainable else ([], trainable + others)
