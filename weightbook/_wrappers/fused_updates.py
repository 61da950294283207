"""Makes an optimizer update a model's small variables as one: centroids, biases and small kernels.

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
_MAX_SIZE = 2**10


def install(optimizer: keras.Optimizer) -> None:
    """Changes how this optimizer, and any inside it, update small variables."""
    if type(optimizer) in ELEMENTWISE:
        keras_optimizers.set_updates(optimizer, functools.partial(_update_all, optimizer))
    for member in list(vars(optimizer).values()):
        if isinstance(member, keras.Optimizer):
            install(member)


def _update_all(optimizer: keras.Optimizer, strategy: Any, pairs: list[Any], rate: Any) -> None:
    by_dtype: dict[tf.DType, dict[int, Any]] = collections.defaultdict(dict)
    alone = []
    for gradient, variable in pairs:
        position = keras_optimizers.position_of(optimizer, variable)
        joined, copies = by_dtype[variable.dtype], strategy.experimental_local_results(gradient)
        is_dense = not isinstance(copies[0], tf.IndexedSlices)
        if is_dense and _size(variable) <= _MAX_SIZE and position not in joined:
            joined[position] = gradient, variable
        else:
            alone.append((gradient, variable))
    view, update = _View(optimizer), strategy.extended.update
    for joined in filter(None, by_dtype.values()):
        gradients, variables = zip(*joined.values(), strict=True)
        step = functools.partial(view.update_joined, list(joined))
        update(variables[0], step, (gradients, variables, rate), group=False)
    for gradient, variable in alone:
        update(variable, view.update_alone, (gradient, rate), group=False)


class _View:
    """What `update_step` takes for `self`. Its methods are called once for each device.

    It reads the step count once. TensorFlow can then share what each update computes from it, such
    as Adam's bias correction.
    """

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self._optimizer, self.iterations = optimizer, tf.convert_to_tensor(optimizer.iterations)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def update_alone(self, variable: tf.Variable, gradient: Any, rate: Any) -> None:
        type(self._optimizer).update_step(self, gradient, variable, rate)

    def update_joined(
        self,
        positions: list[int],
        first: tf.Variable,
        gradients: Sequence[tf.Tensor],
        variables: Sequence[tf.Variable],
        rate: Any,
    ) -> None:
        view, joined = _JoinedView(self, positions), _Joined(variables)
        gradient = _concat([tf.cast(gradient, first.dtype) for gradient in gradients])
        type(self._optimizer).update_step(view, gradient, joined, rate)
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


class _JoinedView(keras_optimizers.WithOnePosition):
    """The same for joined variables: each list of slots has just their joined slot."""

    def __init__(self, view: _View, positions: list[int]) -> None:
        self._view, self._positions = view, positions
        self.slots: dict[str, _Joined] = {}

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._view, name)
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
