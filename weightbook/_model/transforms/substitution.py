"""Makes a variable read as its clustered values while a layer is being called.

Layers reach their weights in too many ways to replace the attributes, but every way
ends at the variable's `value`. So a clustered variable gets a subclass whose `value`
looks in a table of substitutes. The table is per thread, because MirroredStrategy
runs each replica in a thread of its own. Outside a call it is empty, and optimizers
and checkpoints see the latent values.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from weightbook._compat import keras_layers


class Source(Protocol):
    """What provides the substitute for a variable."""

    key: str
    variable: keras.Variable

    @property
    def decodes_rows(self) -> bool: ...
    def values(self, store_indices: bool = False) -> tf.Tensor: ...
    def rows(self, ids: tf.Tensor) -> tf.Tensor: ...
    def store_indices(self) -> None: ...


class _Substitute:
    """The clustered values of one variable, for the length of one call."""

    def __init__(self, source: Source, training: bool) -> None:
        self.source, self._graph, self._values = source, _current_graph(), None
        if not source.decodes_rows:
            # Now rather than at the first read, which may be in the body of a loop.
            self._values = source.values(store_indices=training)
        elif training:
            source.store_indices()

    def read(self) -> tf.Tensor:
        graph = _current_graph()
        while graph is not self._graph and graph and keras_layers.is_control_flow(graph):
            graph = graph.outer_graph
        # An inner tf.function outlives this call, so it must read the variables itself.
        if self._values is None or graph is not self._graph:
            return self.source.values()
        return self._values


class _Table(threading.local):
    def __init__(self) -> None:
        self.substitutes: dict[int, _Substitute] = {}


_table = _Table()


def _current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


@contextlib.contextmanager
def substituted(
    sources: Iterable[Source], training: bool = False, afresh: bool = False
) -> Iterator[None]:
    """Substitutes the variables that are not yet substituted, or all of them if `afresh`."""
    outer = _table.substitutes
    added = {
        id(source.variable): _Substitute(source, training)
        for source in sources
        if afresh or id(source.variable) not in outer
    }
    _table.substitutes = outer | added if added else outer
    try:
        yield
    finally:
        _table.substitutes = outer


def is_active() -> bool:
    return bool(_table.substitutes)


class _Hook(keras_layers.ManualAutocast):
    """The part of a clustered variable's class that is ours."""

    source: Source
    shape: tf.TensorShape

    @property
    def latent(self) -> Any:
        return super().value  # type: ignore[misc]

    @property
    def value(self) -> Any:
        substitute = _table.substitutes.get(id(self))
        return self.autocast(self.latent if substitute is None else substitute.read())

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        """What `tf.gather` calls for the rows of a variable."""
        substitute = _table.substitutes.get(id(self))
        if substitute is not None and substitute.source.decodes_rows:
            return self.autocast(substitute.source.rows(tf.convert_to_tensor(indices)))
        return tf.gather(self.value, indices, name=name)

    @property
    def regularizer(self) -> Callable[..., Any] | None:
        """Penalises the values that the model computes with, not the latent ones."""
        regularizer = super().regularizer  # type: ignore[misc]
        return regularizer and (lambda _: regularizer(self.source.values()))

    @regularizer.setter
    def regularizer(self, value: Any) -> None:
        keras.Variable.regularizer.fset(self, value)

    def assign(self, value: Any) -> Any:
        if id(self) in _table.substitutes:
            raise ValueError(
                f"{self.source.key} is written during a call, so it cannot be clustered. "
                f"Pass overrides={{{self.source.key!r}: None}}."
            )
        return super().assign(value)  # type: ignore[misc]


keras_layers.allow_dispatch(_Hook)


# Keras asks for the shape of an embedding table before a lookup, which would decode all of it.
@tf.experimental.dispatch_for_api(tf.shape, {"input": _Hook})
def _shape(input: Any, out_type: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
    return tf.constant(input.shape.as_list(), out_type or tf.int32)


@functools.cache
def _hooked(cls: type) -> type:
    return type(cls.__name__, (_Hook, cls), {})


def hook(variable: keras.Variable, source: Source) -> None:
    plain: type = type(variable)
    variable.__class__ = _hooked(plain)
    variable.source = source


def unhook(variable: keras.Variable) -> None:
    variable.__class__ = plain_class(variable)
    del variable.source


@contextlib.contextmanager
def hooked(sources: Iterable[Source]) -> Iterator[None]:
    """Lets these variables be substituted for a while, whether or not they are clustered."""
    with contextlib.ExitStack() as stack:
        for source in sources:
            if not isinstance(source.variable, _Hook):
                hook(source.variable, source)
                stack.callback(unhook, source.variable)
        yield


def plain_class(variable: keras.Variable) -> type:
    return type(variable).__bases__[1] if isinstance(variable, _Hook) else type(variable)


def source_of(variable: keras.Variable) -> Any:
    """What `variable` is clustered by, or None."""
    return variable.source if isinstance(variable, _Hook) else None


def latent(variable: keras.Variable) -> Any:
    """The variable's own values."""
    return variable.latent if isinstance(variable, _Hook) else variable.value


def values_of(variable: keras.Variable) -> np.ndarray:
    """Replica 0's values. On a CPU this is a read-only view, not a copy."""
    return np.asarray(tf.convert_to_tensor(latent(variable)))
