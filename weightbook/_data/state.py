"""What a call at inference changes in a model: a stateful RNN's memory, or a seed's counter.

Measuring a model must leave that as it was. Two models can be compared only if they start from
the same state, and draw the same random numbers.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._base import flags
from weightbook._data import batching
from weightbook._transforms import shadowing

Values = list[np.ndarray]

# Two calls on a GPU may add in different orders. A larger relative difference is randomness.
_ROUNDING = 1e-4


class State:
    """The variables that calling a model assigns to. They are found by a call that assigns none.

    Attributes:
        initial: Their values when this was made.
        first_outputs: The outputs of that call.
        has_own_noise: Whether the model draws from `tf.random`, whose state is in no variable.
            Such a model repeats itself only if it runs eagerly, through `call`.
    """

    def __init__(self, model: keras.Model, x: Any, name: str) -> None:
        """`x` is a batch of inputs, from the argument `name`."""
        results = []
        for _ in range(2):
            with batching.explaining_bad_data(model, name), _Recorder() as recorder:
                results.append(model(x, training=False))
        self._variables = list(recorder.assigned.values())
        self.initial, self.first_outputs = self.read(), results[0]
        self.has_own_noise = any(map(_differ, *map(keras.tree.flatten, results)))

    def read(self) -> Values:
        return [variable.numpy() for variable in self._variables]

    def write(self, values: Values) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)

    def call(self, function: Callable[[], Any], start: Values, seed: int) -> tuple[Any, Values]:
        """Runs `function` from the state `start`. Gives its result, and the state that it left."""
        self.write(start)
        try:
            with _seeded(seed) if self.has_own_noise else contextlib.nullcontext():
                return function(), self.read()
        finally:
            self.write(self.initial)

    def in_sequence(
        self, function: Callable[..., Any], start: Values | None = None
    ) -> Callable[..., Any]:
        """`function`, with the state carried from each call to the next, and not in the model."""
        state, count = self.initial if start is None else start, 0

        def next_call(*arguments: Any) -> Any:
            nonlocal state, count
            result, state = self.call(lambda: function(*arguments), state, count := count + 1)
            return result

        return next_call

    def start_for(self, other: "State") -> Values:
        """The state in which the other model is to start: this one's, if it has the same parts."""
        fits = [v.shape for v in self.initial] == [v.shape for v in other.initial]
        return self.initial if fits else other.initial


def written_in_calls(
    model: keras.Layer, calls: Iterable[tuple[Callable[..., Any], Any]]
) -> set[int]:
    """The ids of the variables that these functions assign to. Each is traced for its signature."""
    recorder = _Recorder()

    def record(function: Callable[..., Any], *inputs: Any) -> None:
        with recorder:
            function(*inputs)

    for function, signature in calls:
        # The caller is about to trace the model itself, and can better say why that fails.
        with contextlib.suppress(Exception), shadowing.fresh_traces(model), flags.uncompiled():
            traced = tf.function(functools.partial(record, function), autograph=False)
            traced.get_concrete_function(*signature)
    return set(recorder.assigned)


class _Recorder(keras.StatelessScope):
    """Keeps assignments from reaching the variables, and notes which they were for."""

    def __init__(self) -> None:
        super().__init__()
        self.assigned: dict[int, keras.Variable] = {}

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        super().add_update(update)
        self.assigned[id(update[0])] = update[0]


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds `tf.random`. A program that had seeded it goes on with a seed from its own stream."""
    was_seeded = tf.compat.v1.random.get_seed(None)[0] is not None
    following = int(tf.random.uniform([], 0, 2**31 - 1, tf.int32)) if was_seeded else None
    tf.random.set_seed(seed)
    try:
        yield
    finally:
        tf.random.set_seed(following)


def _differ(first: Any, second: Any) -> bool:
    if not isinstance(first, tf.Tensor) or not first.dtype.is_floating:
        return False
    a, b = (np.asarray(tf.cast(y, tf.float32)) for y in (first, second))
    if a.shape != b.shape:
        return True
    return not np.array_equal(a, b) and not np.allclose(a, b, _ROUNDING, _ROUNDING, equal_nan=True)
