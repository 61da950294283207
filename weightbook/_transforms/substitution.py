"""Makes a variable read as other values while a layer is being called.

Layers reach their weights in too many ways for us to replace the attributes, but every way
ends at the variable's `value`. So the variable gets a subclass, its hook, whose `value` looks
in a table of substitutes. Each thread has its own table, because MirroredStrategy runs each
replica in a thread. Outside a call the table is empty, so optimizers and checkpoints see the
variable's own, latent values.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._compat import keras_layers, keras_optimizers, keras_scopes, tf_gradients
from weightbook._model import Weight
from weightbook._transforms import bundling, recomputation
from weightbook._transforms.transform import Masked, Source, Stage, listeners, stack
from weightbook.kernels._embedding import checked_gather
from weightbook.kernels._layout import shape_of


class Latent(Source):
    """The variable's own values, which are at the bottom of every stack of transforms."""

    def __init__(self, weight: Weight) -> None:
        self.weight, self.reads_rows = weight, weight.is_looked_up

    def read(self, rows: tf.Tensor | None = None, training: bool = False) -> Masked:
        own = latent(self.weight.variable)
        whole = rows is None
        return Masked(tf.convert_to_tensor(own) if whole else checked_gather(own, rows))

    def variables(self) -> list[Any]:
        return [latent(self.weight.variable)]


class _Substitute:
    """What one variable reads as during one call. Without `values`, each read computes it anew."""

    def __init__(self, source: Source, training: bool, values: tf.Tensor | None = None) -> None:
        self.source, self._training, self._values = source, training, values
        self._graph = current_graph()

    def read(self, rows: tf.Tensor | None = None) -> tf.Tensor:
        graph = current_graph()
        while graph is not self._graph and graph and keras_layers.is_control_flow(graph):
            graph = keras_layers.outer_graph(graph)
        # An inner tf.function outlives this call, so it must read the variables itself.
        in_this_call = graph is self._graph
        if self._values is None or not in_this_call:
            return self.source.read(rows, self._training and in_this_call).values
        # `tf.recompute_grad` gives a gradient only to the variables that its function reads.
        tf_gradients.note_reads(self.source.variables())
        return self._values


class _Table(threading.local):
    def __init__(self) -> None:
        self.substitutes: dict[int, _Substitute] = {}  # By the id of the variable.


_table = _Table()


def current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def _substitute_for(variable: Any) -> _Substitute | None:
    if (remembered := recomputation.remembered()) is None:
        return _table.substitutes.get(id(variable))
    source = remembered.get(id(variable))
    return None if source is None else _Substitute(source, training=False)


@contextlib.contextmanager
def substituted(sources: Iterable[Source], training: bool = False) -> Iterator[None]:
    """Makes each source's variable, which must have a hook, read as that source.

    A variable that an outer call has substituted keeps those values.
    """
    before = outer = _table.substitutes
    by_id = {id(source.weight.variable): source for source in sources}
    if (remembered := recomputation.remembered()) is not None:
        # A recomputation has a tape of its own, which must see the values being computed.
        by_id = {key: remembered.get(key, source) for key, source in by_id.items()}
        outer = {key: _Substitute(s, False) for key, s in remembered.items() if key not in by_id}
    new = {key: source for key, source in by_id.items() if key not in outer}
    if not new:
        yield
        return
    _table.substitutes = outer | _substitutes(new, training)
    try:
        with recomputation.remembering({k: s.source for k, s in _table.substitutes.items()}):
            yield
    finally:
        _table.substitutes = before


def _substitutes(sources: dict[int, Source], training: bool) -> dict[int, _Substitute]:
    for listener in listeners(sources.values()) if training else ():
        listener.before_step()
    # Whole weights are computed now, since the first read may be inside the body of a loop.
    whole = {key: source for key, source in sources.items() if not source.reads_rows}
    results = bundling.read_all(list(whole.values()), training)
    values = {key: result.values for key, result in zip(whole, results, strict=True)}
    return {key: _Substitute(s, training, values.get(key)) for key, s in sources.items()}


def to_save_alone(top: Source) -> Source:
    """Returns `top`, or raises if a file without the wrapper would need more than its values."""
    if any(each.stage is Stage.QUANTIZED for each in stack(top)):
        raise ValueError(
            f"{top.weight.layer.name} is saved without its quantized model, which has the ranges "
            "of its activations. Save that model, or call strip_quantization on this one."
        )
    return top


def is_active() -> bool:
    """Whether this thread is substituting any variable."""
    return bool(_table.substitutes or recomputation.remembered())


class _Hook(keras_layers.ManualAutocast):
    """The mixin that a variable's class gets, so that it can be substituted."""

    source: Source
    shape: tf.TensorShape

    @property
    def latent(self) -> Any:
        return super().value  # type: ignore[misc]

    @property
    def value(self) -> Any:
        substitute = _substitute_for(self)
        return self.autocast(self.latent if substitute is None else substitute.read())

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        """An .h5 file without the wrapper gets what the layer computes with.

        Keras's .h5 writer reads the variables directly, and never calls `save_own_variables`.
        """
        if keras_scopes.is_using_h5() and not vars(self).pop("is_saved_with_wrapper", False):
            return np.asarray(to_save_alone(self.source).final_values())
        return super().__array__(*args, **kwargs)  # type: ignore[misc]

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        """What `tf.gather` calls for the rows of a variable."""
        substitute = _substitute_for(self)
        if substitute is None or not substitute.source.reads_rows:
            return tf.gather(self.value, indices, name=name)
        ids = tf.convert_to_tensor(indices)
        rows = substitute.read(tf.reshape(ids, [-1]))
        return self.autocast(tf.reshape(rows, [*shape_of(ids), *self.shape[1:]]))

    @property
    def regularizer(self) -> Callable[..., Any] | None:
        """Penalises the values that the model computes with, and not the latent ones."""
        regularizer = super().regularizer  # type: ignore[misc]
        return regularizer and (lambda _: regularizer(self.source.read().values))

    @regularizer.setter
    def regularizer(self, value: Any) -> None:
        keras.Variable.regularizer.fset(self, value)

    @property
    def constraint(self) -> Callable[..., Any] | None:
        """A Keras optimizer asks for this after each step, so a custom loop need not report one."""
        for listener in listeners([self.source]):
            for optimizer in keras_scopes.owners(keras.Optimizer)[:1]:
                listener.step(keras_optimizers.is_updating(optimizer))
        return super().constraint  # type: ignore[misc]

    @constraint.setter
    def constraint(self, value: Any) -> None:
        keras.Variable.constraint.fset(self, value)

    def assign(self, value: Any) -> Any:
        if id(self) in _table.substitutes:
            key = self.source.weight.key
            stage = next((each.stage for each in stack(self.source)), Stage.CLUSTERED)
            raise ValueError(
                f"{key} is written during a call, so it cannot be {stage}. "
                f"Pass overrides={{{key!r}: None}}."
            )
        return super().assign(value)  # type: ignore[misc]


keras_layers.allow_dispatch(_Hook)


# Keras asks for the shape of an embedding table before a lookup, which would compute all of it.
@tf.experimental.dispatch_for_api(tf.shape, {"input": _Hook})
def _shape(input: Any, out_type: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
    return tf.constant(input.shape.as_list(), out_type or tf.int32)


@functools.cache
def _hooked_class(cls: type) -> type:
    return type(cls.__name__, (_Hook, cls), {})


def hook(source: Source) -> None:
    """Makes `source` the top of its variable's stack."""
    variable = source.weight.variable
    variable.__class__ = _hooked_class(plain_class(variable))
    variable.source = source


def unhook(variable: keras.Variable) -> None:
    variable.__class__ = plain_class(variable)
    del variable.source


def plain_class(variable: keras.Variable) -> type:
    """The variable's class without the hook."""
    return type(variable).__bases__[1] if isinstance(variable, _Hook) else type(variable)


def source_of(variable: keras.Variable) -> Any:
    """The transform at the top of the variable's stack, or None if it has none."""
    return variable.source if isinstance(variable, _Hook) else None


def top_of(weight: Weight) -> Source:
    """What the weight reads as in a call."""
    return source_of(weight.variable) or Latent(weight)


def latent(variable: keras.Variable) -> Any:
    """The TensorFlow variable that holds the variable's own values."""
    return variable.latent if isinstance(variable, _Hook) else variable.value
