"""Knows which layer each op belongs to, before and after a converter has renamed it."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from weightbook import _model
from weightbook._transforms import shadowing

_TAG = re.compile(r"\bwb(\d+)_")


class Places:
    """A place is a layer's key or, for an op between the layers, that op's name.

    Converters keep the name scopes of ops, so each place gets a numbered one.

    Attributes:
        names: All the places so far, in the order of their first ops.
    """

    def __init__(self, model: keras.Layer) -> None:
        self._model, self._layers = model, list(_model.layers_by_key(model).items())
        self.names: list[str] = []
        self._numbers: dict[str, int] = {}

    def tagging_layers(self) -> contextlib.AbstractContextManager[None]:
        """Within this, a trace of the model has the scopes that `of_traced` reads."""
        calls = {id(x): _in_scope(f"wb{i}_", x.call) for i, (_, x) in enumerate(self._layers)}
        return shadowing.shadowed(self._model, ("call", lambda layer: calls.get(id(layer))))

    def of_traced(self, op: tf.Operation, outer: str) -> str:
        """`outer` is the place of the op that calls this one's function."""
        if not (tags := _TAG.findall(op.name)):
            return outer or op.name
        key, layer = self._layers[int(tags[-1])]
        if key and not isinstance(layer, keras.Model):
            return key
        own = _TAG.split(op.name)[-1].partition("/")[2]
        return f"{key}/{own}" if key else own

    def scope(self, place: str) -> contextlib.AbstractContextManager[Any]:
        """For the ops that the converter gets."""
        if place not in self._numbers:
            self._numbers[place] = len(self.names)
            self.names.append(place)
        return tf.name_scope(f"wb{self._numbers[place]}_/")  # With the slash, it is not nested.

    def of_converted(self, name: str) -> str | None:
        """The name of a fused op lists its parts, with semicolons between them."""
        tags = next(filter(None, map(_TAG.findall, name.split(";"))), None)
        return self.names[int(tags[-1])] if tags else None


def _in_scope(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with tf.name_scope(name):
            return method(*args, **kwargs)

    return tf.autograph.experimental.do_not_convert(call)
