"""The private names of Keras's optimizers."""

import contextlib
from typing import Any

import keras

from weightbook._compat.keras_training import overriding

_REDUCTION = "_all_reduce_sum_gradients"


def without_reduction(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[None]:
    """Stops the optimizer from summing its gradients over the replicas: the caller has done so."""
    # The replicas' threads share the optimizer and take turns, so their blocks are not nested.
    # Only the first to enter sets the override, and only that one removes it.
    if _REDUCTION in vars(optimizer):
        return contextlib.nullcontext()
    return overriding(optimizer, _REDUCTION, lambda pairs: pairs)


def reduced(optimizer: keras.Optimizer, pairs: list[Any]) -> list[Any]:
    """Sums (gradient, variable) pairs over the replicas, except inside `without_reduction`."""
    return getattr(optimizer, _REDUCTION)(pairs)


def built_with(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that `apply` updates when it is given none."""
    return list(optimizer._trainable_variables)
