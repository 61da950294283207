"""`backward_passes_per_step`: adds up a rank's gradients, so that it sends them less often."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook.distribute._cluster.external_state import StandIn
from weightbook.distribute._collectives.reduction import divided
from weightbook.horovod import _gradients


class Accumulator:
    """Holds the sums. As in Horovod, they are not the optimizer's variables, and are not saved."""

    def __init__(self, passes: int, average: bool) -> None:
        self.passes, self.average = passes, average
        self._count: tf.Variable | None = None
        self._sums: dict[int, tf.Variable] = {}

    def add(
        self,
        grads: Sequence[Any],
        variables: Sequence[Any],
        step: Callable[[list[Any]], Any],
        wait: Callable[[], None],
    ) -> None:
        """Adds the gradients. Then calls `step` with the sums if that is due, or else `wait`."""
        if self._count is None:
            with tf.init_scope():
                self._count = tf.Variable(0, trainable=False, dtype=tf.int64)
        for gradient, variable in zip(grads, variables, strict=True):
            if isinstance(gradient, tf.IndexedSlices):
                self._sum_of(variable).scatter_add(gradient)
            elif gradient is not None:
                self._sum_of(variable).assign_add(gradient)
        sums = [self._sums.get(_gradients.key_of(variable)) for variable in variables]

        def step_and_clear() -> None:
            totals = [None if each is None else each.read_value() for each in sums]
            step([divided(x, self.passes if self.average else 1) for x in totals])
            for each in (each for each in sums if each is not None):
                each.assign(tf.zeros_like(each))

        tf.cond(self._count.assign_add(1) % self.passes == 0, step_and_clear, wait)

    def _sum_of(self, variable: keras.Variable) -> tf.Variable:
        if isinstance(variable, StandIn):
            raise ValueError(
                f"The gradients of the dynamic table {variable.state.name} cannot be added up over "
                "several passes. Leave out backward_passes_per_step, and use a larger batch."
            )
        if (key := _gradients.key_of(variable)) not in self._sums:
            with tf.init_scope():
                zeros = tf.zeros(variable.shape, variable.dtype)
                self._sums[key] = tf.Variable(zeros, trainable=False)
        return self._sums[key]
