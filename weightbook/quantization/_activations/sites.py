"""The places in a layer's call at which a tensor can be replaced."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from weightbook import _model
from weightbook._compat import keras_layers
from weightbook._transforms import shadowing

# Takes a place and the tensor there, and gives the tensor to go on with.
Visit = Callable[[str, tf.Tensor], tf.Tensor]

BEFORE_ACTIVATION = "before activation"


class Site(NamedTuple):
    """One tensor of a model.

    Attributes:
        layer: The layer's key, which is empty for the model itself.
        place: "input 0", or "input 0/name" within a dict; "output 0"; or `BEFORE_ACTIVATION`.
        extents: How far its range reaches below zero and above it, if a runtime fixes that.
    """

    layer: str
    place: str
    extents: Sequence[float] | None = None


def intercept(layer: keras.Layer, visit: Visit, places: Collection[str] | None = None) -> None:
    """Passes the float tensors at these places, or at all, through `visit` in each call."""
    method, activation = layer.call, vars(layer).get("activation")
    signature = inspect.signature(method)
    is_function = callable(activation) and not isinstance(activation, keras.Layer)
    has_place = is_function and activation is not keras.activations.linear

    def at(place: str, value: Any) -> Any:
        is_float = isinstance(value, tf.Tensor) and value.dtype.is_floating
        if not is_float or (places is not None and place not in places):
            return value
        keras_layers.take_mask(result := visit(place, value), value)
        return result

    def at_each(names: list[str], structure: Any) -> Any:
        old = keras.tree.flatten(structure)
        new = list(map(at, names, old))
        is_same = all(a is b for a, b in zip(old, new, strict=True))
        return structure if is_same else keras.tree.pack_sequence_as(structure, new)

    def call(*args: Any, **kwargs: Any) -> Any:
        run = method
        if has_place and (places is None or BEFORE_ACTIVATION in places):
            view = view_of(layer)
            vars(view)["activation"] = lambda x: activation(at(BEFORE_ACTIVATION, x))
            run = functools.partial(type(layer).call, view)
        # A graph takes its inputs in several forms and orders, and its layers get them sorted out.
        if not _model.is_graph(layer):
            bound = signature.bind(*args, **kwargs)
            paths = (path for path, _ in keras.tree.flatten_with_path(bound.args))
            args = at_each([f"input {'/'.join(map(str, path))}" for path in paths], bound.args)
            kwargs = bound.kwargs
        outputs = run(*args, **kwargs)
        return at_each([f"output {i}" for i in range(len(keras.tree.flatten(outputs)))], outputs)

    shadowing.shadow(layer, "call", tf.autograph.experimental.do_not_convert(call))


def view_of(layer: keras.Layer) -> keras.Layer:
    """A shallow copy to run `call` on. It can get another activation, unseen by other threads."""
    view = object.__new__(type(layer))
    vars(view).update(vars(layer))
    return view
