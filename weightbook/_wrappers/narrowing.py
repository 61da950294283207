"""Copies a model with narrower layers, such that it can be saved and opened again."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import layers

from weightbook import _model
from weightbook._compat import keras_layers
from weightbook._wrappers.copier import copy_with_values

Shape = tuple[int, ...]
_CONVOLUTIONS = layers.Conv1D, layers.Conv2D, layers.Conv3D
_TRANSPOSED = layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose
_SEPARABLE = layers.SeparableConv1D, layers.SeparableConv2D
# The arguments that `changes` gives.
_SIZES = {
    *("units", "filters", "groups", "output_dim", "num_heads"),
    *("output_shape", "batch_shape", "target_shape"),
}
# The version of what `Narrowed.get_config` gives.
_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Widths:
    """What differs from a model's own code, by keys.

    Attributes:
        configs: For each layer that is made anew, the changes to its config.
        shapes: Those of the weights that other layers hold themselves.
    """

    configs: dict[str, dict[str, Any]]
    shapes: dict[str, Shape]


def is_made_anew(layer: keras.Layer) -> bool:
    """Whether its config says how wide it is, and it can be built from that alone."""
    is_leaf = len(_model.layers(layer)) == 1 and _model.is_stock(type(layer))
    return is_leaf or isinstance(layer, layers.MultiHeadAttention | layers.Embedding)


def changes(layer: keras.Layer, shapes: list[Shape], output: Shape) -> dict[str, Any]:
    """To the config of a layer whose weights and first output are to have these shapes."""
    config = layer.get_config()
    if isinstance(layer, layers.Dense):
        return {"units": shapes[0][-1]}
    if isinstance(layer, _CONVOLUTIONS):
        is_depthwise = layer.groups > 1 and shapes[0][-2] == 1
        groups = layer.groups * shapes[0][-1] // layer.filters if is_depthwise else layer.groups
        return {"filters": shapes[0][-1], "groups": groups}
    if isinstance(layer, _TRANSPOSED + _SEPARABLE):
        return {"filters": shapes[1][-1] if isinstance(layer, _SEPARABLE) else shapes[0][-2]}
    if isinstance(layer, layers.Embedding):
        return {"output_dim": shapes[0][-1]}
    if isinstance(layer, layers.MultiHeadAttention):
        return {"num_heads": shapes[0][1]} | _sizes(config, "output_shape", output)
    if isinstance(layer, layers.EinsumDense):
        _, kernel, result = re.split(",|->", layer.equation.replace("...", ""))
        sizes = dict(zip(kernel, shapes[0], strict=True))
        given = list(config["output_shape"])
        letters = zip(result[-len(given) :], given, strict=True)
        return {"output_shape": [sizes.get(letter, size) for letter, size in letters]}
    if isinstance(layer, layers.InputLayer):
        return _sizes(config, "batch_shape", output)
    return _sizes(config, "target_shape", output)


def _sizes(config: dict[str, Any], name: str, shape: Shape) -> dict[str, Any]:
    """The last sizes of `shape`, but for those that the config leaves open."""
    if not (given := config.get(name)):
        return {}
    pairs = zip(reversed(given), reversed(shape), strict=False)
    return {name: [old if old in (None, -1) else new for old, new in pairs][::-1]}


def narrowed(
    model: keras.Model, widths: Widths, builds: Mapping[str, Any] | None = None
) -> keras.Model:
    """A copy whose new weights have no useful values. Without `builds`, it needs a call."""
    by_key, weights = _model.layers_by_key(model), {w.key: w for w in _model.weights(model)}
    replacements: list[tuple[Any, Any]] = []
    for key, changed in widths.configs.items():
        new = type(by_key[key]).from_config(by_key[key].get_config() | changed)
        if builds and builds[key]:
            new.build_from_config(builds[key])
        replacements.append((by_key[key], new))
    for key, shape in widths.shapes.items():
        replacements.append((weights[key].variable, np.zeros(shape, weights[key].variable.dtype)))
    return copy_with_values(model, replacements)


def make_savable(model: keras.Model, original: keras.Model, widths: Widths) -> None:
    """Only a Sequential or functional model's config is made of those of its layers."""
    by_key = _model.layers_by_key(original)
    holders = {key[: found.start()] for key in widths.configs for found in re.finditer("^|/", key)}
    are_stock = all(
        _model.is_graph(by_key[key]) and _model.is_stock(type(by_key[key]))
        for key in holders & by_key.keys()
    )
    if isinstance(original, Narrowed):
        config, earlier = original.narrowing()
        configs = {key: earlier.configs.get(key, {}) | own for key, own in widths.configs.items()}
        _mark(model, config, Widths(earlier.configs | configs, earlier.shapes | widths.shapes))
    elif widths.shapes or not are_stock:
        try:
            config = _as_json(keras.saving.serialize_keras_object(original))
            config.pop("compile_config", None)
        except Exception as error:  # get_config is the user's code, which may raise anything.
            config = error
        _mark(model, config, widths)


@keras.saving.register_keras_serializable("weightbook")
class Narrowed:
    """A mixin for a model whose own code would build it at its old widths.

    Its config has that of the original, which is built and then narrowed again.
    """

    narrowing: Any

    def get_config(self) -> dict[str, Any]:
        (original, widths), by_key = self.narrowing(), _model.layers_by_key(self)
        if isinstance(original, Exception):
            raise original
        builds = {key: by_key[key].get_build_config() for key in widths.configs}
        return _as_json(
            {"version": _VERSION, "original": original, "builds": builds} | vars(widths)
        )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Model:
        if config["version"] > _VERSION:
            raise ValueError("A newer weightbook pruned this model's channels. Upgrade weightbook.")
        original = keras_layers.deserialize_built(config["original"])
        widths = Widths(config["configs"], config["shapes"])
        if unknown := {name for own in widths.configs.values() for name in own} - _SIZES:
            raise ValueError(f"A narrowed model's config is damaged: {min(unknown)} is no size.")
        known = {*_model.layers_by_key(original), *(w.key for w in _model.weights(original))}
        if missing := {*widths.configs, *widths.shapes} - known:
            raise ValueError(
                f"{original.name} lacks {min(missing)}, whose channels were pruned. Its class must "
                "be as it was, and have a `build` if Keras cannot build it from shapes."
            )
        model = narrowed(original, widths, config["builds"])
        _mark(model, config["original"], widths)
        return model


def _as_json(config: Any) -> Any:
    """With lists for tuples, to which Keras would give a form of its own."""
    return json.loads(json.dumps(config))


def _mark(model: keras.Model, original: Any, widths: Widths) -> None:
    if not issubclass(cls := model.__class__, Narrowed):
        model.__class__ = _subclass(cls)
    model.narrowing = lambda: (original, widths)  # The lambda hides them from Keras's tracking.


@functools.cache
def _subclass(cls: type) -> type:
    """It has the same name and module, from which files and keys take their paths."""
    made = type(cls.__name__, (Narrowed, cls), {"__module__": cls.__module__})
    register = keras.saving.register_keras_serializable("weightbook", Narrowed.__name__)
    register(made)
    # The name must lead to the mixin again: keras-hub opens a preset as any registered subclass.
    register(Narrowed)
    return made
