"""Finds out whether an object refers, even indirectly, to a model's layers or variables."""

import contextlib
import dis
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

TfFunction = tf.types.experimental.PolymorphicFunction


def reaches(start: Any, targets: set[int]) -> bool:
    """Whether `start` is, or refers to, an object with one of these ids."""
    seen, stack = {}, [start]
    while stack:
        value = stack.pop()
        if id(value) in targets:
            return True
        if id(value) not in seen:
            seen[id(value)] = value  # Holding the object keeps its id unique.
            stack.extend(_referents(value))
    return False


def used_globals(function: types.FunctionType) -> dict[str, Any]:
    """The global variables that a function names, apart from other functions."""
    scope = function.__globals__
    names = (name for name in _names(function.__code__) if name in scope)
    return {n: scope[n] for n in names if not isinstance(scope[n], types.FunctionType)}


def _names(code: types.CodeType) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _referents(value: Any) -> Iterable[Any]:
    if isinstance(value, type | types.ModuleType | tf.Tensor | tf.Graph | tf.distribute.Strategy):
        return ()
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # The cell is empty.
            return [value.cell_contents]
    if isinstance(value, types.FunctionType):
        defaults = value.__defaults__, value.__kwdefaults__
        return [value.__closure__, *defaults, *used_globals(value).values()]
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, TfFunction):
        return [value.python_function]
    if isinstance(value, tf.types.experimental.ConcreteFunction):
        return value.variables
    return getattr(value, "__dict__", {}).values()
