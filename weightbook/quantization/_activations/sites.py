"""The places in a layer's call at which a tensor can be replaced."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from weightbook import _model
from weightbook._compat import keras_layers

# Takes a place and the tensor there, and gives the tensor to go on with.
Visit = Callable[[str, tf.Tensor], tf.Tensor]

BEFORE_ACTIVATION = "before activation"


class Site(NamedTuple):
    """One tensor of a model.

    Attributes:
        layer: The layer's key, which is empty for the model itself.
        place: "input 0", "input 1" and so on; the same for outputs; or `BEFORE_ACTIVATION`.
    """

    layer: str
    place: str


def intercept(layer: keras.Layer, visit: Visit, places: Collection[str] | None = None) -> None:
    """Passes the float tensors at these places, or at all, through `visit` in each call."""
    method, activation = layer.call, vars(layer).get("activation")
    is_function = callable(activation) and not isinstance(activation, keras.Layer)
    has_place = is_function and activation is not keras.activations.linear

    def at(place: str, value: Any) -> Any:
        is_float = isinstance(value, tf.Tensor) and value.dtype.is_floating
        if not is_float or (places is not None and place not in places):
            return value
        keras_layers.take_mask(result := visit(place, value), value)
        return result

    def at_each(kind: str, structure: Any) -> Any:
        old = keras.tree.flatten(structure)
        new = [at(f"{kind} {i}", value) for i, value in enumerate(old)]
        is_same = all(a is b for a, b in zip(old, new, strict=True))
        return structure if is_same else keras.tree.pack_sequence_as(structure, new)

    def call(*args: Any, **kwargs: Any) -> Any:
        run = method
        if has_place and (places is None or BEFORE_ACTIVATION in places):
            view = view_of(layer)
            vars(view)["activation"] = lambda x: activation(at(BEFORE_ACTIVATION, x))
            run = functools.partial(type(layer).call, view)
        return at_each("output", run(*at_each("input", args), **kwargs))

    _model.shadow(layer, "call", tf.autograph.experimental.do_not_convert(call))


def view_of(layer: keras.Layer) -> keras.Layer:
    """A shallow copy to run `call` on. It can get another activation, unseen by other threads."""
    view = object.__new__(type(layer))
    vars(view).update(vars(layer))
    return view
