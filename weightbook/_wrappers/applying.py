"""The steps that `cluster_weights` and `prune_low_magnitude` take with what they are given."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook import _model
from weightbook._base import arguments
from weightbook._compat import keras_layers
from weightbook._wrappers import copier
from weightbook.distribute._cluster.variables import scope_of


def wrap_each(
    given: Any,
    argument: str,
    in_place: bool,
    wrap: Callable[[keras.Layer], keras.Layer],
    is_for_one: bool = False,
) -> Any:
    """Calls `wrap` on a model or a layer, or on each layer in a list, or on their copies.

    Args:
        given: The user's value for `argument`.
        is_for_one: Whether there are `overrides` or a `name`, which a list cannot have.
    """
    in_place, is_list = arguments.flag("in_place", in_place), isinstance(given, list | tuple)
    if is_list and is_for_one:
        raise ValueError(
            "overrides and name do not apply to a list. Make a model of the layers, or pass "
            "each one by itself."
        )
    # An input is a tensor or an InputLayer, which a list for Sequential may start with.
    inputs = (keras.KerasTensor, keras.layers.InputLayer)
    members = list(given) if is_list else [given]
    layers = {id(x): x for x in members if not isinstance(x, inputs)}
    for layer in layers.values():
        _model.check_layer(layer, argument)
        if in_place:
            _check_in_scope(layer)

    with scope_of(v for layer in layers.values() for v in layer.weights):
        if not in_place:
            # An unbuilt layer is not copied: it has no weights yet, and its owner may build it.
            copied = {
                key: layer
                for key, layer in layers.items()
                if _model.is_built(layer) or layer.weights or isinstance(layer, keras.Model)
            }
            layers |= zip(copied, copier.copies(list(copied.values()), argument), strict=True)
        wrappers = {key: wrap(layer) for key, layer in layers.items()}
    results = [wrappers.get(id(x), x) for x in members]
    return results if is_list else results[0]


def set_input_shape(wrapper: keras.Layer, shape: Sequence[int | None] | None) -> None:
    """Builds a model for examples of this shape, and lets a Sequential model start with a layer."""
    if shape is None:
        return
    if not isinstance(shape, tuple | list | tf.TensorShape):
        raise ValueError(f"input_shape must be one example's shape, such as (8,); got {shape!r}.")
    keras_layers.set_input_shape(wrapper, tuple(shape))
    if isinstance(wrapper, keras.Model):
        wrapper.build((None, *shape))


def _check_in_scope(layer: keras.Layer) -> None:
    if layer.weights and tf.distribute.has_strategy():
        strategy = tf.distribute.get_strategy()
        if not strategy.extended.variable_created_in_scope(layer.weights[0].value):
            raise ValueError(
                f"With in_place=True, {layer.name} must be created in the strategy's scope. "
                "Build or load it there, or pass in_place=False."
            )
