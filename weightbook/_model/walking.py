"""Finds the layers and weights of a model, and gives each weight its key.

A key is the path to the weight. In a Sequential or functional model a step is a
layer's name. In any other layer it is the attribute that holds the next layer, because
the names that Keras generates there change whenever `__init__` runs.
"""

import collections
import functools
import re
from collections.abc import Iterator
from typing import Any

import keras

from weightbook._compat import keras_layers
from weightbook._model.weight import Weight


class Transparent:
    """Marks a wrapper. Keys pass through it, so they are the same with and without it."""

    layer: keras.Layer
    name: str

    def _copy_around(self, layer: keras.Layer) -> keras.Layer:
        """A copy of this wrapper and its state, around `layer`, which is a copy of its own."""
        raise NotImplementedError


def is_functional(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.Model) and isinstance(layer, keras.Function)


def is_graph(layer: keras.Layer) -> bool:
    """Whether `layer` is a Sequential or functional model."""
    return isinstance(layer, keras.Sequential) or is_functional(layer)


def symbolic_inputs(layer: keras.Layer) -> Any:
    """The `keras.Input`s of a functional or built Sequential model, or else None."""
    if is_functional(layer := unwrapped(layer)):
        return layer.input
    inputs = getattr(layer, "inputs", None) if is_graph(layer) else None
    return inputs[0] if inputs else None


def is_stock(cls: type) -> bool:
    """Whether the class comes with Keras, TensorFlow or Python, and is not the user's."""
    return cls.__module__.partition(".")[0] in ("keras", "tensorflow", "builtins")


def layers(root: keras.Layer) -> list[keras.Layer]:
    """`root` and every layer below it, once each, wrappers included."""
    found = {id(root): root}
    queue = collections.deque([root])
    while queue:
        for layer in keras_layers.sublayers(queue.popleft()):
            if id(layer) not in found:
                found[id(layer)] = layer
                queue.append(layer)
    return list(found.values())


def weights(root: keras.Layer) -> list[Weight]:
    """Each weight of `root` once, in the model's order. A shared one takes its shortest path."""
    found = {
        id(member): Weight(key, member, ancestors)
        for key, member, ancestors in _members(root)
        if isinstance(member, keras.Variable)
    }
    return [found[id(v)] for v in unwrapped(root).weights if id(v) in found]


def layers_by_key(root: keras.Layer) -> dict[str, keras.Layer]:
    """Each layer once, without its wrappers. The key of `root` is empty."""
    below = {key: member for key, member, _ in _members(root) if isinstance(member, keras.Layer)}
    return {"": unwrapped(root)} | below


def _members(root: keras.Layer) -> Iterator[tuple[str, Any, tuple[keras.Layer, ...]]]:
    """Each variable and layer below `root`, after its key and before the layers that hold it."""
    root = unwrapped(root)
    seen = {id(root)}
    queue: collections.deque[tuple[str, tuple[keras.Layer, ...]]]
    queue = collections.deque([("", (root,))])
    while queue:
        prefix, ancestors = queue.popleft()
        for step, member in _steps(ancestors):
            if id(member) in seen:
                continue
            seen.add(id(member))
            yield prefix + step, member, ancestors
            if isinstance(member, keras.Layer):
                queue.append((f"{prefix}{step}/", (*ancestors, member)))


def unwrapped(layer: keras.Layer) -> keras.Layer:
    """The layer inside any wrappers, or `layer` itself if it is no wrapper."""
    return unwrapped(layer.layer) if isinstance(layer, Transparent) else layer


def _steps(ancestors: tuple[keras.Layer, ...]) -> Iterator[tuple[str, Any]]:
    """The variables and sublayers of the last layer, each with a step that is unique there."""
    layer = ancestors[-1]
    variables, below = keras_layers.own_variables(layer), keras_layers.sublayers(layer)
    attributes = attribute_paths(layer)
    steps = []
    for variable in variables:
        is_named = not re.fullmatch(r"variable(_\d+)?", variable.name)
        steps.append(variable.name if is_named else attributes.get(id(variable), "variable"))
    # A subclass creates its layers again when it is loaded, and Keras then renumbers them.
    names_are_stable = all(is_graph(a) and is_stock(type(a)) for a in ancestors)
    for sublayer in below:
        name = (
            sublayer.name
            if names_are_stable
            else _without_number(unwrapped(sublayer), sublayer.name)
        )
        steps.append(name if is_graph(layer) else attributes.get(id(sublayer), name))

    taken = set()
    for step, member in zip(steps, variables + [unwrapped(s) for s in below], strict=True):
        unique, copies = step, 0
        while unique in taken:
            copies += 1
            unique = f"{step}_{copies}"
        taken.add(unique)
        yield unique, member


def _without_number(layer: keras.Layer, name: str) -> str:
    """Drops the counter from a name such as `dense_7`."""
    stem = re.sub(r"_\d+$", "", name)
    is_generated = stem.replace("_", "") == type(layer).__name__.replace("_", "").lower()
    return stem if is_generated else name


def attribute_paths(layer: keras.Layer) -> dict[int, str]:
    """The first attribute, such as `blocks/0`, that holds each variable or layer, by its id."""
    paths: dict[int, str] = {}

    def visit(path: str, value: Any) -> None:
        if isinstance(value, keras.Layer | keras.Variable):
            paths.setdefault(id(value), path)
        elif isinstance(value, dict | list | tuple):
            for step, item in value.items() if isinstance(value, dict) else enumerate(value):
                visit(f"{path}/{step}", item)

    for name, value in vars(layer).items():
        is_inherited = name in base_attributes(keras.Layer)
        if not is_inherited and not keras_layers.is_bookkeeping(layer, name):
            visit(name.lstrip("_"), value)
    return paths


@functools.cache
def base_attributes(cls: type) -> frozenset[str]:
    """The attributes that Keras gives every layer, or every model."""
    return frozenset(vars(cls(name="blank")))
