"""Keeps the layers inside a wrapper clustered when they are entered some other way.

`clustered.get_layer("encoder")(x)` does not pass through the wrapper, and a method
that is a `tf.function` would replay a trace made from the latent values. Each such
method is shadowed by an attribute of the layer; its class is not touched.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from weightbook._compat import keras_layers
from weightbook._model.structure import references, walking
from weightbook._model.transforms import substitution


def shadow_methods(root: keras.Layer) -> None:
    for layer in walking.layers(root):
        sources = [s for s in map(substitution.source_of, layer.weights) if s is not None]
        if not sources:
            continue
        for name, function in _traced_methods(layer).items():
            _shadow(layer, name, _traced_twice(function))
        # Keras differentiates a rematerialized call only by the variables read inside it.
        afresh = keras_layers.is_rematerialized(layer)
        _shadow(layer, "call", with_substitutes(layer.call, sources, afresh))


def restore_methods(root: keras.Layer) -> None:
    for layer in walking.layers(root):
        plain = plain_attributes(layer)
        vars(layer).clear()
        vars(layer).update(plain)


@contextlib.contextmanager
def fresh_traces(root: keras.Layer) -> Iterator[None]:
    """Sets the layers' traces aside for a while, and then drops those made meanwhile."""
    with contextlib.ExitStack() as stack:
        for layer in walking.layers(root):
            attributes = vars(layer)
            for name, function in _traced_methods(layer).items():
                if name in attributes:
                    stack.callback(attributes.update, {name: attributes[name]})
                else:
                    stack.callback(attributes.pop, name)
                attributes[name] = keras_layers.like_function(function, function.python_function)
        yield


def plain_attributes(layer: keras.Operation) -> dict[str, Any]:
    """`vars(layer)` as it was before `shadow_methods`."""
    attributes = {}
    for name, value in vars(layer).items():
        while isinstance(value, _Shadow) and value.hidden is not None:
            value = value.hidden
        if not isinstance(value, _Shadow):
            attributes[name] = value
    return attributes


def with_substitutes(
    method: Callable[..., Any], sources: list[Any], afresh: bool = False
) -> Callable[..., Any]:
    @functools.wraps(method, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        with substitution.substituted(sources, afresh=afresh):
            return method(*args, **kwargs)

    return tf.autograph.experimental.do_not_convert(call)


class _Shadow(functools.partial[Any]):
    """A function that stands in for a method, or for the attribute `hidden`."""

    hidden: Any


def _shadow(layer: keras.Layer, name: str, function: Callable[..., Any]) -> None:
    shadow = _Shadow(function)
    functools.update_wrapper(shadow, getattr(layer, name), updated=())
    shadow.hidden = vars(layer).get(name)
    vars(layer)[name] = shadow


def _traced_methods(layer: keras.Layer) -> dict[str, Any]:
    """The layer's own `tf.function`s, and those of its class bound to it."""
    members: dict[str, Any] = {}
    for owner in reversed(type(layer).__mro__):
        members.update(vars(owner))
    bound = {n: m.__get__(layer, type(layer)) for n, m in members.items() if _is_traced(m)}
    return {n: m for n, m in (bound | plain_attributes(layer)).items() if _is_traced(m)}


def _is_traced(member: Any) -> bool:
    return isinstance(member, references.TfFunction)


def _traced_twice(function: Any) -> Callable[..., Any]:
    clustered = keras_layers.like_function(function, function.python_function)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (clustered if substitution.is_active() else function)(*args, **kwargs)

    return call
