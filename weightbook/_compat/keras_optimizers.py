"""The private names of Keras's optimizers."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras

from weightbook._compat.keras_training import overriding, wrapping_method

_REDUCTION = "_all_reduce_sum_gradients"
_UPDATES = "_distributed_tf_update_step"

# Takes a strategy, (gradient, TensorFlow variable) pairs and a learning rate.
Updates = Callable[[Any, list[Any], Any], None]


def without_reduction(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[None]:
    """Stops the optimizer from summing its gradients over the replicas: the caller has done so."""
    # The replicas' threads share the optimizer and take turns, so their blocks are not nested.
    # Only the first to enter sets the override, and only that one removes it.
    if _REDUCTION in vars(optimizer):
        return contextlib.nullcontext()
    return overriding(optimizer, _REDUCTION, lambda pairs: pairs)


def wrapping_accumulation(
    optimizer: keras.Optimizer, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Wraps the part of `apply` that chooses between accumulating the gradients and updating."""
    if not optimizer.gradient_accumulation_steps:
        return contextlib.nullcontext()
    return wrapping_method(optimizer, "_backend_apply_gradients", wrapper)


def reduced(optimizer: keras.Optimizer, pairs: list[Any]) -> list[Any]:
    """Sums (gradient, variable) pairs over the replicas, except inside `without_reduction`."""
    return getattr(optimizer, _REDUCTION)(pairs)


def built_with(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that `apply` updates when it is given none."""
    return list(optimizer._trainable_variables)


def position_of(optimizer: keras.Optimizer, variable: Any) -> int:
    """The variable's place in `built_with`, and in each list of slots."""
    return optimizer._get_variable_index(variable)


def is_updating(optimizer: keras.Optimizer) -> Any:
    """Within `apply`: whether it changes the variables, and does not only accumulate gradients."""
    steps = optimizer.gradient_accumulation_steps
    return (optimizer._iterations + 1) % steps == 0 if steps else True


def count_call(optimizer: keras.Optimizer) -> None:
    """Counts a call of `apply` that had no variable to change."""
    optimizer._iterations.assign_add(1)


def set_updates(optimizer: keras.Optimizer, updates: Updates) -> None:
    """Replaces this one optimizer's loop that calls `update_step` for each variable and device."""
    vars(optimizer)[_UPDATES] = updates


class WithOnePosition:
    """A mixin for an object on which `update_step` runs: any variable's slots are at place 0."""

    def _get_variable_index(self, variable: Any) -> int:
        return 0
