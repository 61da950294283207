"""Refuses, or warns of, the Keras methods that would silently lose a layer's transforms."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import keras

from weightbook._compat import keras_layers
from weightbook._model.structure import walking
from weightbook._model.transforms import substitution
from weightbook._model.transforms.transform import Stage

# The layers whose wrapper Keras has just saved. It saves a layer before those inside it.
_saved_with_wrapper: weakref.WeakSet[keras.Layer] = weakref.WeakSet()


def of(layer: keras.Layer) -> dict[str, Callable[..., Any]]:
    """For a layer with a transformed weight, what is to replace each method, by its name."""
    guards: dict[str, Callable[..., Any]] = {"quantize": functools.partial(quantize, layer)}
    if any(map(substitution.source_of, keras_layers.own_variables(layer))):
        guards["save_own_variables"] = functools.partial(_save_own_variables, layer)
    if isinstance(layer, keras.Sequential):
        guards["pop"] = functools.partial(_pop, layer)
    return guards


def quantize(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> None:
    """Keras would quantize the latent values, and drop the variable that has the transform."""
    stage = _stage(layer)
    raise ValueError(
        f"{layer.name} is {stage}, which Keras's quantize would undo. Call {stage.stripper} first."
    )


def note_saving(wrapper: keras.Layer) -> None:
    _saved_with_wrapper.update(walking.layers(wrapper))


def _save_own_variables(layer: keras.Layer, store: Any) -> None:
    if layer not in _saved_with_wrapper:
        stage = _stage(layer)
        warnings.warn(
            f"{layer.name} is saved without the model in which it is {stage}, so the file gets its "
            f"un{stage}, latent values. Save that model, or call {stage.stripper} on this one.",
            stacklevel=2,
        )
    _saved_with_wrapper.discard(layer)
    type(layer).save_own_variables(layer, store)


def _pop(model: keras.Sequential, /, *args: Any, **kwargs: Any) -> keras.Layer:
    """The wrapper would keep the layer's state, and then write files that cannot be loaded."""
    if any(map(substitution.source_of, (last := model.layers[-1]).weights)):
        raise ValueError(
            f"{last.name} is {_stage(last)}, and cannot be removed. Call {_stage(last).stripper}, "
            "remove it, and wrap the model again, which keeps the other layers' values."
        )
    return type(model).pop(model, *args, **kwargs)


def _stage(layer: keras.Layer) -> Stage:
    """The latest that any of the layer's weights has reached."""
    tops = filter(None, map(substitution.source_of, layer.weights))
    return max((top.stage for top in tops), default=Stage.CLUSTERED)
