"""Traces a function once for all the tables that are alike.

A `tf.function` captures the resources that it uses, so each table would need a graph of its own.
Here the resources' handles are arguments. A model with dozens of tables then holds one small graph
and a call for each table, and starts about as quickly as a model with one.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, cast

import numpy as np
import tensorflow as tf

from weightbook._compat import tf_functions

Function = TypeVar("Function", bound=Callable[..., Any])


class Traceable:
    """An object that a `traced_once` function can take. It gets a copy with only these fields."""

    traced_fields: tuple[str, ...] = ()


def traced_once(function: Function) -> Function:
    """Decorates a function, so that calls with the same layout of arguments share one graph.

    The arguments may be nested in tuples, dicts and `Traceable` objects. Tensors and NumPy values
    may differ between calls, and so may the lengths of their first axes. Anything else is part of
    the layout, and must be hashable. The function runs on the CPU.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        tensors: list[tf.Tensor] = []
        with tf.device("/device:CPU:0"):
            return _trace(function, _take_apart(arguments, tensors))(*tensors)

    return cast(Function, call)


def _take_apart(value: Any, tensors: list[tf.Tensor]) -> Hashable:
    """Returns the layout of `value`, and appends its tensors to `tensors`."""
    if tf.is_tensor(value) or isinstance(value, np.ndarray | np.generic):
        tensor = tf.convert_to_tensor(value)
        # Otherwise a gradient tape would have TensorFlow trace a backward function too.
        tensors.append(tf.stop_gradient(tensor) if tensor.dtype.is_floating else tensor)
        return tf.TensorSpec([None, *tensor.shape[1:]][: tensor.shape.rank], tensor.dtype)
    if isinstance(value, Traceable):
        items: Any = ((name, getattr(value, name)) for name in value.traced_fields)
    elif isinstance(value, dict | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
    else:
        return value
    return type(value), tuple((name, _take_apart(member, tensors)) for name, member in items)


def _put_together(layout: Any, tensors: Iterator[tf.Tensor]) -> Any:
    if not isinstance(layout, tuple):
        return next(tensors) if isinstance(layout, tf.TensorSpec) else layout
    cls, items = layout
    members = {name: _put_together(member, tensors) for name, member in items}
    if issubclass(cls, Traceable):
        vars(copy := object.__new__(cls)).update(members)
        return copy
    return members if issubclass(cls, dict) else tuple(members.values())


# The bound keeps a program that meets ever new layouts from holding all their graphs.
@functools.lru_cache(maxsize=512)
def _trace(function: Callable[..., Any], layout: Hashable) -> Callable[..., Any]:
    def run(*tensors: tf.Tensor) -> Any:
        with tf.device("/device:CPU:0"):
            return function(*_put_together(layout, iter(tensors)))

    run.__name__ = function.__name__.lstrip("_")
    specs = [each for each in tf.nest.flatten(layout) if isinstance(each, tf.TensorSpec)]
    # The graph is cached, so it must belong neither to the caller's graph nor to its device.
    with tf.init_scope(), tf.device(None):
        return tf_functions.not_inlined(run).get_concrete_function(*specs)
