"""Lists what weightbook offers to its users, by following the `__all__` of each module.

The docstring tests, the list of released signatures and docs/api.md all start from here.
"""

import enum
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import weightbook

# The names that the example in a docstring may use without defining them.
EXAMPLE_SETUP = """\
import keras
import numpy as np
import tensorflow as tf
import weightbook as wb
import weightbook.horovod.tensorflow as hvd

hvd.init()
keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((8,)),
        keras.layers.Dense(16, "relu", name="hidden"),
        keras.layers.Dense(4, name="logits"),
    ],
    name="mlp",
)
rng = np.random.default_rng(0)
x, y = rng.normal(size=(64, 8)).astype("float32"), rng.integers(4, size=64)
"""


def names(module: ModuleType = weightbook, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each public name, such as "export.save_packed", with the object that it names."""
    for name in module.__all__:
        value = getattr(module, name)
        yield prefix + name, value
        if inspect.ismodule(value):
            yield from names(value, f"{prefix}{name}.")


def functions_and_classes() -> dict[str, Any]:
    """Each public function and class once, under its shortest name inside a package."""
    found = {}
    # `weightbook.compress` is a shortcut to `compression.compress`, so the top level comes last.
    for name, value in sorted(names(), key=lambda item: item[0].count(".") or float("inf")):
        if callable(value) and value not in found.values():
            found[name] = value
    return dict(sorted(found.items()))


def members(cls: type) -> dict[str, Any]:
    """A class's public methods, properties and constants, without those inherited from Keras."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        if base.__module__.startswith("weightbook.")
        for name, member in vars(base).items()
        if not name.startswith("_")
    }


def signature(function: Any, bound: bool = False) -> str:
    """The parameters of a function or constructor, as Python source without annotations.

    With `bound`, the first parameter is `self` or `cls` and is left out.
    """
    if inspect.isclass(function):
        if function.__init__ is object.__init__:
            return "()"
        function, bound = function.__init__, True
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else _Code(p.default))
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters[bound:]))


def source(value: Any) -> str:
    """How one would write a constant or a default value."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if inspect.isclass(value) or inspect.isfunction(value):
        return value.__name__
    # A dataclass shows a default that it makes anew for each object as "<factory>".
    return "..." if repr(value).startswith("<") else repr(value)


class _Code:
    """Prints as `source(value)` inside an `inspect.Signature`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return source(self.value)
