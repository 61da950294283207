"""Keeps the layers inside a wrapper clustered when they are entered some other way.

`clustered.get_layer("encoder")(x)` does not pass through the wrapper, and a method
that is a `tf.function` would replay a trace made from the latent values. Each such
method is shadowed by an attribute of the layer; its class is not touched.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from weightbook.clustering import _keras_private, _substitution, _walk

_TfFunction = tf.types.experimental.PolymorphicFunction


def shadow_methods(root: keras.Layer) -> None:
    for layer in _walk.layers(root):
        sources = [s for s in map(_substitution.source_of, layer.weights) if s is not None]
        if not sources:
            continue
        for name in _traced_methods(layer):
            _shadow(layer, name, _traced_twice(getattr(layer, name)))
        # Keras differentiates a rematerialized call only by the variables read inside it.
        afresh = _keras_private.is_rematerialized(layer)
        _shadow(layer, "call", with_substitutes(layer.call, sources, afresh))


def restore_methods(root: keras.Layer) -> None:
    for layer in _walk.layers(root):
        plain = plain_attributes(layer)
        vars(layer).clear()
        vars(layer).update(plain)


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
        with _substitution.substituted(sources, afresh=afresh):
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


def _traced_methods(layer: keras.Layer) -> list[str]:
    members: dict[str, Any] = {}
    for owner in (*reversed(type(layer).__mro__), layer):
        members.update(vars(owner))
    return [name for name, member in members.items() if isinstance(member, _TfFunction)]


def _traced_twice(function: Any) -> Callable[..., Any]:
    clustered = _keras_private.like_function(function, function.python_function)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (clustered if _substitution.is_active() else function)(*args, **kwargs)

    return call
