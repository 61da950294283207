"""Lets Keras 3 accept the two calls of Keras 2 that Horovod's guides tell every script to make.

Both are errors otherwise, so no program that works is changed.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras

from weightbook._compat import wrapping


class _CallableList(list[Any]):
    def __call__(self) -> list[Any]:
        return list(self)


@functools.cache
def accept_horovods_calls() -> None:
    """These are `compile(experimental_run_tf_function=False)` and `optimizer.variables()`."""
    # Not on keras.Model itself: Keras would see a custom `compile`, and load no optimizer.
    wrapping.wrap_method(_definer(keras.Model, "compile"), "compile", _compile)
    for cls in keras.Optimizer, *keras.Optimizer.__subclasses__():
        _make_variables_callable(_definer(cls, "variables"))


def _compile(
    original: Callable[..., None],
    *args: Any,
    experimental_run_tf_function: Any = None,
    **kwargs: Any,
) -> None:
    return original(*args, **kwargs)


@functools.cache
def _make_variables_callable(cls: Any) -> None:
    if isinstance(original := vars(cls)["variables"], property):
        cls.variables = original.getter(lambda self: _CallableList(original.__get__(self)))


def _definer(cls: type, name: str) -> type:
    return next(base for base in cls.__mro__ if name in vars(base))
