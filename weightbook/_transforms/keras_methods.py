"""Refuses or mends the Keras methods that would silently lose a layer's transforms."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import keras

from weightbook import _model
from weightbook._base import flags
from weightbook._compat import keras_layers, tf_checkpoints
from weightbook._transforms import substitution
from weightbook._transforms.transform import Stage, stack

# The layers whose wrapper Keras has just saved. It saves a layer before those inside it.
_saved_with_wrapper: weakref.WeakSet[keras.Layer] = weakref.WeakSet()


def of(layer: keras.Layer) -> dict[str, Callable[..., Any]]:
    """For a layer with a transformed weight, what is to replace each method, by its name."""
    methods: dict[str, Callable[..., Any]] = {"quantize": functools.partial(quantize, layer)}
    if any(map(substitution.source_of, keras_layers.own_variables(layer))):
        methods["save_own_variables"] = functools.partial(_save_own_variables, layer)
        methods |= tf_checkpoints.with_more_children(layer, functools.partial(_state, layer))
    if isinstance(layer, keras.Sequential):
        methods["pop"] = functools.partial(_pop, layer)
    return methods


def quantize(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> None:
    """Keras would quantize the latent values, and drop the variable that has the transform."""
    stage = _stage(layer)
    raise ValueError(
        f"{layer.name} is {stage}, which Keras's quantize would undo. Call {stage.stripper} first."
    )


def note_saving(wrapper: keras.Layer) -> None:
    _saved_with_wrapper.update(_model.layers(wrapper))


def _save_own_variables(layer: keras.Layer, store: Any) -> None:
    """A file without the wrapper has no codebook, so it gets what the layer computes with."""
    tops = filter(None, map(substitution.source_of, keras_layers.own_variables(layer)))
    alone = [] if layer in _saved_with_wrapper else list(map(substitution.to_save_alone, tops))
    _saved_with_wrapper.discard(layer)
    with flags.uncompiled(), substitution.substituted(alone):
        type(layer).save_own_variables(layer, store)


def _state(layer: keras.Layer) -> dict[str, keras.Variable]:
    """The codebooks and masks, which a checkpoint of a model without the wrapper needs too."""
    tops = enumerate(map(substitution.source_of, keras_layers.own_variables(layer)))
    states = ((i, transform.state()) for i, top in tops for transform in stack(top))
    return {f"weightbook_{role}_{i}": v for i, state in states for role, v in state.items()}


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
