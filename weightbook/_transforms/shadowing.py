"""Applies a wrapper's transforms when a layer inside it is called directly.

`clustered.get_layer("encoder")(x)` does not pass through the wrapper. And a method that is a
`tf.function` would replay a trace that was made from the latent values. So each such method is
shadowed by an attribute of the layer, which leaves the layer's class as it is.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook import _model
from weightbook._compat import keras_layers, keras_training
from weightbook._transforms import keras_methods, substitution
from weightbook._transforms.transform import Source


def shadow_methods(root: keras.Layer) -> None:
    """Shadows `call` and the `tf.function`s of each layer that has a transformed weight.

    It also replaces the methods that `keras_methods` covers, such as `quantize`.
    """
    for layer in _model.layers(root):
        sources = [s for s in map(substitution.source_of, layer.weights) if s is not None]
        if not sources or isinstance(layer, _model.Transparent):
            continue
        for name, function in _tf_functions(layer).items():
            shadow(layer, name, _with_separate_traces(function))
        shadow(layer, "call", with_substitutes(layer.call, sources))
        for name, method in keras_methods.of(layer).items():
            shadow(layer, name, method)


def restore_methods(root: keras.Layer) -> None:
    """Undoes `shadow_methods`."""
    for layer in _model.layers(root):
        plain = plain_attributes(layer)
        vars(layer).clear()
        vars(layer).update(plain)


def fresh_traces(root: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Gives the layers new `tf.function`s for a while, so that no trace is reused or kept."""
    return keras_training.all_of(
        keras_training.overriding(layer, name, keras_layers.like_function(f, f.python_function))
        for layer in _model.layers(root)
        for name, f in _tf_functions(layer).items()
    )


def plain_attributes(layer: keras.Operation) -> dict[str, Any]:
    """`vars(layer)` as it was before `shadow_methods`."""
    attributes = {}
    for name, value in vars(layer).items():
        while isinstance(value, _Shadow) and value.hidden is not None:
            value = value.hidden
        if not isinstance(value, _Shadow):
            attributes[name] = value
    return attributes


def with_substitutes(method: Callable[..., Any], sources: Sequence[Source]) -> Callable[..., Any]:
    """`method`, run inside `substituted(sources)`."""

    @functools.wraps(method, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        with substitution.substituted(sources):
            return method(*args, **kwargs)

    return tf.autograph.experimental.do_not_convert(call)


class _Shadow(functools.partial[Any]):
    """A function in a layer's attributes. `hidden` is the attribute that it replaced, if any."""

    hidden: Any


def shadow(layer: keras.Layer, name: str, function: Callable[..., Any]) -> None:
    """Puts `function` in place of one of the layer's methods. A copy of the layer lacks it."""
    new = _Shadow(function)
    functools.update_wrapper(new, getattr(layer, name, function), updated=())
    new.hidden = vars(layer).get(name)
    vars(layer)[name] = new


def unshadow(layer: keras.Layer, name: str) -> None:
    """Undoes the last `shadow` of this method."""
    if (hidden := vars(layer).pop(name).hidden) is not None:
        vars(layer)[name] = hidden


@contextlib.contextmanager
def shadowed(root: keras.Layer, *replacements: tuple[str, Callable[[Any], Any]]) -> Iterator[None]:
    """Shadows methods of all the layers, until the block ends.

    A replacement is a method's name, and a function from a layer to its new method or to None.
    """
    with contextlib.ExitStack() as stack:
        for layer, (name, replacement) in itertools.product(_model.layers(root), replacements):
            if method := replacement(layer):
                shadow(layer, name, method)
                stack.callback(unshadow, layer, name)
        yield


def _tf_functions(layer: keras.Layer) -> dict[str, Any]:
    """The layer's own `tf.function`s, and those of its class bound to it."""
    members: dict[str, Any] = {}
    for owner in reversed(type(layer).__mro__):
        members.update(vars(owner))
    bound = {n: m.__get__(layer, type(layer)) for n, m in members.items() if _is_tf_function(m)}
    return {n: m for n, m in (bound | plain_attributes(layer)).items() if _is_tf_function(m)}


def _is_tf_function(member: Any) -> bool:
    return isinstance(member, tf.types.experimental.PolymorphicFunction)


def _with_separate_traces(function: Any) -> Callable[..., Any]:
    """Keeps the traces made with substitutes apart from those made with the latent values."""
    transformed = keras_layers.like_function(function, function.python_function)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (transformed if substitution.is_active() else function)(*args, **kwargs)

    return call
