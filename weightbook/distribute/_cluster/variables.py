"""Finds the strategy of variables, and creates variables that each replica keeps for itself."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf


def replica_local_variable(
    cls: type[keras.Variable],
    initializer: Callable[..., Any],
    shape: tuple[int, ...],
    dtype: str,
    name: str,
) -> keras.Variable:
    """A variable of which each replica writes its own copy, with no communication.

    Outside a replica, a read gives the first replica's copy and a write goes to all copies.
    """
    # Layer.add_weight has no way to ask for this synchronization.
    return cls(
        initializer,
        shape=shape,
        dtype=dtype,
        name=name,
        trainable=False,
        autocast=False,
        synchronization="on_read",
        aggregation="only_first_replica",
    )


def assign_each_replica(variable: keras.Variable, compute: Callable[[], tf.Tensor]) -> None:
    """Sets each replica's copy to what `compute` gives on that replica's device."""
    strategy = strategy_of([variable])
    copies = strategy.experimental_local_results(variable.value) if strategy else [variable.value]
    for copy in copies:
        # In the scope, a mirrored variable is read on the current device.
        with scope_of([variable]), tf.device(copy.device):
            copy.assign(compute())


def scatter_in_replica(variable: keras.Variable, positions: tf.Tensor, values: tf.Tensor) -> None:
    """Writes some elements of a replica-local vector, to the copies that `assign` would write."""
    held, strategy = variable.value, strategy_of([variable])
    if not isinstance(held, tf.Variable):  # In a `keras.StatelessScope`.
        variable.assign(tf.tensor_scatter_nd_update(held, positions[..., None], values))
        return
    in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    copies = strategy.experimental_local_results(held) if strategy and not in_replica else [held]
    for copy in copies:
        with tf.device(copy.device):
            on_gpu = tf.DeviceSpec.from_string(copy.device).device_type == "GPU"
            (_compiled_scatter if on_gpu else _scatter)(copy.handle, positions, values)


def _scatter(handle: tf.Tensor, positions: tf.Tensor, values: tf.Tensor) -> None:
    # A replica-local variable has no scatter methods.
    tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=positions, updates=values)


# For integers, TensorFlow's GPU kernel copies the whole variable to the host and back.
_compiled_scatter = tf.function(_scatter, jit_compile=True, autograph=False, reduce_retracing=True)


def strategy_of(variables: Iterable[keras.Variable]) -> tf.distribute.Strategy | None:
    """The strategy that these variables were created under, if any."""
    strategies = (getattr(v.value, "distribute_strategy", None) for v in variables)
    return next((strategy for strategy in strategies if strategy is not None), None)


def scope_of(variables: Iterable[keras.Variable]) -> contextlib.AbstractContextManager[Any]:
    """Enters the strategy of these variables, unless the caller has entered one."""
    strategy = None if tf.distribute.has_strategy() else strategy_of(variables)
    return strategy.scope() if strategy else contextlib.nullcontext()
