"""Traces a function once for all the tables that are alike.

A `tf.function` captures the resources that it uses, so each table would need a graph of its own.
Here the resources' handles are arguments. A model with dozens of tables then holds one small graph
and a call for each table, and starts about as quickly as a model with one.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import tensorflow as tf

Function = TypeVar("Function", bound=Callable[..., Any])

# TensorFlow inlines an ordinary call. That runs a little faster, but the same ops are then
# optimized again for each table. So only this many calls of a function in one graph are ordinary.
_INLINED_CALLS = 2


class Traceable:
    """An object that a `traced_once` function can take. It gets a copy with only these fields."""

    traced_fields: tuple[str, ...] = ()


def traced_once(function: Function) -> Function:
    """Decorates a function, so that calls with the same layout of arguments share one graph.

    The arguments may be nested in tuples, dicts and `Traceable` objects. Tensors and NumPy values
    may differ between calls, and so may the lengths of their first axes. Anything else is part of
    the layout, and must be hashable. The function runs on the CPU, and has no gradient.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        tensors: list[tf.Tensor] = []
        with tf.device("/device:CPU:0"):
            return _trace(function, _take_apart(arguments, tensors))(*tensors)

    return cast(Function, call)


@dataclasses.dataclass(frozen=True)
class _Spec:
    """Stands for a tensor in a layout. It is much quicker to hash than a `tf.TensorSpec`."""

    shape: tuple[int | None, ...]
    dtype: str


def _take_apart(value: Any, tensors: list[tf.Tensor]) -> Any:
    """Returns the layout of `value`, and appends its tensors to `tensors`."""
    if isinstance(value, tf.Tensor | np.ndarray | np.generic):
        tensor = value if isinstance(value, tf.Tensor) else tf.constant(value)
        tensors.append(_no_gradient(tensor))
        shape = tuple(tensor.shape)
        return _Spec(shape and (None, *shape[1:]), tensor.dtype.name)
    if isinstance(value, Traceable):
        items: Any = ((name, getattr(value, name)) for name in value.traced_fields)
    elif isinstance(value, dict | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
    else:
        return value
    return type(value), tuple((name, _take_apart(member, tensors)) for name, member in items)


def _put_together(layout: Any, tensors: Iterator[tf.Tensor]) -> Any:
    if not isinstance(layout, tuple):
        return next(tensors) if isinstance(layout, _Spec) else layout
    cls, items = layout
    members = {name: _put_together(member, tensors) for name, member in items}
    if issubclass(cls, Traceable):
        vars(copy := object.__new__(cls)).update(members)
        return copy
    return members if issubclass(cls, dict) else tuple(members.values())


def _leaves(layout: Any) -> list[Any]:
    is_leaf = not isinstance(layout, tuple)
    return [layout] if is_leaf else [x for _, member in layout[1] for x in _leaves(member)]


# The bound keeps a program that meets ever new layouts from holding all their graphs.
@functools.lru_cache(maxsize=512)
def _trace(function: Callable[..., Any], layout: Hashable) -> Callable[..., Any]:
    def run(*tensors: tf.Tensor) -> Any:
        with tf.device("/device:CPU:0"):
            return function(*_put_together(layout, iter(tensors)))

    run.__name__ = function.__name__.lstrip("_")
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in _leaves(layout) if isinstance(x, _Spec)]
    # The graph is cached, so it must belong neither to the caller's graph nor to its device.
    with tf.init_scope(), tf.device(None):
        traced = tf.function(run, autograph=False).get_concrete_function(*specs)
    is_stateful = any(op.op_def.is_stateful for op in traced.graph.get_operations())
    calls_in: weakref.WeakKeyDictionary[tf.Graph, int] = weakref.WeakKeyDictionary()

    def call(*tensors: tf.Tensor) -> Any:
        if tf.executing_eagerly():
            return traced(*tensors)
        graph = tf.compat.v1.get_default_graph()
        calls_in[graph] = calls_in.get(graph, 0) + 1
        is_inlined = calls_in[graph] <= _INLINED_CALLS
        result = traced(*tensors) if is_inlined else _call_by_if(traced, is_stateful, tensors)
        return None if result is None else tf.nest.map_structure(_no_gradient, result)

    return call


def _call_by_if(traced: Any, is_stateful: bool, tensors: Sequence[tf.Tensor]) -> Any:
    """An `If` with the same function in both branches is the cheapest call that is not inlined."""
    traced.add_to_graph()
    branch = tf.compat.v1.NameAttrList(name=traced.name)
    results = (tf.raw_ops.If if is_stateful else tf.raw_ops.StatelessIf)(
        cond=True,
        input=tensors,
        Tout=[output.dtype for output in traced.outputs],
        then_branch=branch,
        else_branch=branch,
        output_shapes=[output.shape for output in traced.outputs],
    )
    return tf.nest.pack_sequence_as(traced.structured_outputs, results) if traced.outputs else None


def _no_gradient(tensor: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(tensor) if tensor.dtype.is_floating else tensor
