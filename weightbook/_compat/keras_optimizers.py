"""The private names of Keras's optimizers."""

import contextlib
from typing import Any

import keras

from weightbook._compat.keras_training import overriding

_REDUCTION = "_all_reduce_sum_gradients"


def without_reduction(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[None]:
    """Tells the optimizer that its gradients are already summed over the replicas."""
    # Replicas take turns, so the first to enter is not the last to leave.
    if _REDUCTION in vars(optimizer):
        return contextlib.nullcontext()
    return overriding(optimizer, _REDUCTION, lambda pairs: pairs)


def reduced(optimizer: keras.Optimizer, pairs: list[Any]) -> list[Any]:
    """Pairs of a gradient and a variable, summed over the replicas unless they already are."""
    return getattr(optimizer, _REDUCTION)(pairs)


def built_with(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that `apply` updates when it is given none."""
    return list(optimizer._trainable_variables)
