"""Makes an optimizer update the transforms' small variables as one.

Adam takes about twenty launches for a variable, however small it is. An optimizer that treats each
element by itself gives the same result on many variables laid end to end. So its own `update_step`
runs once, on the joined variables and their joined slots. The variables and slots stay as they are,
and so do the files that store them.
"""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import optimizers

from weightbook._compat import keras_optimizers

# Lamb, Adafactor and Muon look at a whole variable, and a subclass might.
ELEMENTWISE = (
    *(optimizers.SGD, optimizers.RMSprop, optimizers.Adagrad, optimizers.Adadelta, optimizers.Ftrl),
    *(optimizers.Adam, optimizers.AdamW, optimizers.Adamax, optimizers.Nadam, optimizers.Lion),
)
# For a larger variable, the copies would cost more than the launches.
_MAX_SIZE = 2**16


class UpdatedTogether:
    """Marks the class of a variable that may be joined with others for its update."""


def install(optimizer: keras.Optimizer) -> None:
    """Changes how this optimizer, and any inside it, update such variables, and no others."""
    if type(optimizer) in ELEMENTWISE:
        keras_optimizers.set_updates(optimizer, functools.partial(_update_all, optimizer))
    for member in list(vars(optimizer).values()):
        if isinstance(member, keras.Optimizer):
            install(member)


def _update_all(optimizer: keras.Optimizer, strategy: Any, pairs: list[Any], rate: Any) -> None:
    known, alone = keras_optimizers.built_with(optimizer), []
    by_dtype = collections.defaultdict(list)
    for gradient, variable in pairs:
        position = keras_optimizers.position_of(optimizer, variable)
        is_small = isinstance(known[position], UpdatedTogether) and _size(variable) <= _MAX_SIZE
        if is_small and isinstance(gradient, tf.Tensor | tf.distribute.DistributedValues):
            by_dtype[variable.dtype].append((gradient, variable, position))
        else:
            alone.append((gradient, variable))
    keras_optimizers.own_updates(optimizer)(strategy, alone, rate)
    for entries in by_dtype.values():
        gradients, variables, positions = map(list, zip(*entries, strict=True))
        update = functools.partial(_update_on_device, optimizer, positions)
        strategy.extended.update(variables[0], update, (gradients, variables, rate), group=False)


def _update_on_device(
    optimizer: keras.Optimizer,
    positions: list[int],
    first: tf.Variable,
    gradients: list[tf.Tensor],
    variables: list[tf.Variable],
    rate: Any,
) -> None:
    view, joined = _JoinedOptimizer(optimizer, positions), _Joined(variables)
    type(optimizer).update_step(view, _concat(gradients), joined, rate)
    for each in joined, *view.slots.values():
        each.write_back()


class _Joined:
    """Stands for variables laid end to end, in an optimizer's arithmetic."""

    def __init__(self, variables: Sequence[Any]) -> None:
        self._variables, self.value = variables, _concat(variables)
        self.dtype, self.shape = self.value.dtype, self.value.shape

    def write_back(self) -> None:
        parts = tf.split(self.value, [_size(variable) for variable in self._variables])
        for variable, part in zip(self._variables, parts, strict=True):
            is_vector = len(variable.shape) == 1
            variable.assign(part if is_vector else tf.reshape(part, variable.shape))

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> tf.Tensor:
        return self.value

    def __add__(self, other: Any) -> tf.Tensor:
        return self.value + other

    def __sub__(self, other: Any) -> tf.Tensor:
        return self.value - other

    def __mul__(self, other: Any) -> tf.Tensor:
        return self.value * other

    __radd__, __rmul__ = __add__, __mul__


class _JoinedOptimizer(keras_optimizers.WithOnePosition):
    """What `update_step` takes for `self`: the optimizer, with each list of slots joined."""

    def __init__(self, optimizer: keras.Optimizer, positions: list[int]) -> None:
        self._optimizer, self._positions = optimizer, positions
        self.slots: dict[str, _Joined] = {}

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._optimizer, name)
        if not isinstance(member, list):
            return member
        if name not in self.slots:
            self.slots[name] = _Joined([member[i].value for i in self._positions])
        return [self.slots[name]]

    def assign(self, variable: _Joined, value: Any) -> None:
        variable.value = tf.cast(value, variable.dtype)

    def assign_add(self, variable: _Joined, value: Any) -> None:
        variable.value += tf.cast(value, variable.dtype)

    def assign_sub(self, variable: _Joined, value: Any) -> None:
        variable.value -= tf.cast(value, variable.dtype)


def _concat(tensors: Sequence[Any]) -> tf.Tensor:
    return tf.concat([t if t.shape.rank == 1 else tf.reshape(t, [-1]) for t in tensors], 0)


def _size(variable: Any) -> int:
    return math.prod(variable.shape)
