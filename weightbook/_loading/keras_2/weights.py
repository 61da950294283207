"""Gives a model its weights and vocabularies, from a file that stores them layer by layer."""

from collections.abc import Sequence
from typing import Any, Protocol

import keras
import numpy as np

from weightbook import _model
from weightbook._compat import keras_layers
from weightbook._loading.keras_2.building import Builder
from weightbook._loading.keras_2.refusals import REBUILD, Refusal, blaming

LOOKUPS = keras.layers.IntegerLookup, keras.layers.StringLookup, keras.layers.TextVectorization


class Place(Protocol):
    """Where a file keeps one layer, or a list of them."""

    def attribute(self, name: str) -> "Place | None": ...

    def layers(self) -> "Place | None":
        """Those of a model."""

    def take(self, key: str, class_name: str) -> "Place | None":
        """The next of some layers. One format knows it by its key, and the other by its class."""

    def has_more(self, class_name: str) -> bool:
        """Whether a layer that is known by its class was not taken."""
        return False

    def arrays(self, names: Sequence[Sequence[str]]) -> list[Any]:
        """Of the layer's own variables, each of which may have had any of some names."""

    def vocabulary(self, is_inverted: bool) -> tuple[list[Any], Any]:
        """A lookup's tokens, and any IDF weights."""


def assign(variables: Sequence[keras.Variable], arrays: Sequence[Any]) -> None:
    """An array may still be in its file, and is read only if its shape is right."""
    wanted, stored = ([tuple(each.shape) for each in group] for group in (variables, arrays))
    if wanted != stored:
        raise ValueError(f"its weights have the shapes {wanted}, and the file has {stored}")
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(np.asarray(array))


def is_adapted(layer: keras.Layer) -> bool:
    """Whether it is a `Discretization` that needs what Keras 2 kept in a weight."""
    return isinstance(layer, keras.layers.Discretization) and layer.bin_boundaries is None


def set_summary(layer: keras.layers.Discretization, arrays: Sequence[Any]) -> None:
    (layer.summary,) = map(np.asarray, arrays)
    layer.finalize_state()


def filled(built: Builder, root: Place) -> keras.Model:
    """The finished model, with what the file keeps at `root` and below."""
    done: set[int] = set()

    def fill(layer: keras.Layer, place: Place | None, class_name: str) -> None:
        if place is None:
            return
        done.add(id(layer))
        with blaming(layer.name, class_name):
            _fill_own(layer, place)
        if isinstance(layer, LOOKUPS):
            return
        if id(layer) in built.members:
            held = [(x["config"]["name"], x["class_name"], y) for x, y in built.members[id(layer)]]
            return fill_each(held, place.layers())
        # A layer that is held twice is stored where Keras 2 came upon it first.
        for name, value in sorted(vars(layer).items(), reverse=True):
            if isinstance(value, keras.Layer) and id(value) not in done:
                fill(value, place.attribute(name), type(value).__name__)
            elif isinstance(value, list | tuple | dict):
                pairs = value.items() if isinstance(value, dict) else enumerate(value)
                below = ((key, each) for key, each in pairs if isinstance(each, keras.Layer))
                held = [(str(key), type(each).__name__, each) for key, each in below]
                fill_each(held, place.attribute(name))
        if isinstance(layer, keras.Model):  # The user's code made it, and chose new names.
            weighted = enumerate(each for each in layer.layers if each.weights)
            held = [(f"layer_with_weights-{i}", type(x).__name__, x) for i, x in weighted]
            fill_each(held, place.layers())

    def fill_each(held: list[tuple[str, str, keras.Layer]], place: Place | None) -> None:
        for key, class_name, layer in held:
            if place is not None and id(layer) not in done:
                fill(layer, place.take(key, class_name), class_name)
        for key, class_name, _ in held:
            if place is not None and place.has_more(class_name):
                raise Refusal(f"it has more layers like {key} than the model. {REBUILD}")

    fill(built.model, root, "Model")
    for layer in _model.layers(built.model):
        if id(layer) not in done and keras_layers.own_variables(layer):
            raise Refusal(
                f"it has no weights for the layer {layer.name}. A class of your own must keep its "
                "layers in the same attributes as in Keras 2. Or save the model as .h5."
            )
    return built.finished()


def _fill_own(layer: keras.Layer, place: Place) -> None:
    if isinstance(layer, LOOKUPS):
        if (config := layer.get_config())["vocabulary"] is None:
            tokens, idf_weights = place.vocabulary(config.get("invert", False))
            if isinstance(layer, keras.layers.IntegerLookup):
                tokens = list(map(int, tokens))
            if idf_weights is not None:
                # A file may leave out the tokens for unknown words, but never their weights.
                unknown = [config.get("oov_token", "[UNK]")] * config.get("num_oov_indices", 1)
                tokens = tokens if tokens[: len(unknown)] == unknown else unknown + tokens
                idf_weights = idf_weights[: len(tokens)]
            layer.set_vocabulary(tokens, idf_weights)
    elif is_adapted(layer):
        set_summary(layer, place.arrays([["summary"]]))
    else:
        variables = keras_layers.own_variables(layer)
        # Keras 3 has dropped the first word of depthwise_kernel.
        names = [
            [v.name, f"depthwise_{v.name}", *(k for k, value in vars(layer).items() if value is v)]
            for v in variables
        ]
        assign(variables, place.arrays(names))
