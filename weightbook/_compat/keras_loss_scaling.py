"""Lets `LossScaleOptimizer` handle variables whose gradients must stay sparse."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook._compat import call_stack


def wrapper_that_is_building(optimizer: keras.Optimizer) -> keras.Optimizer | None:
    """The LossScaleOptimizer around `optimizer`, if it is calling `optimizer.build` right now.

    `compile` adds loss scaling by itself, and this call is all that the optimizer sees of it.
    """
    wrapper = next(call_stack.callers(keras.optimizers.LossScaleOptimizer), None)
    return wrapper if wrapper and wrapper.inner_optimizer is optimizer else None


def accept_variables(
    wrapper: keras.Optimizer, cls: type, check_finite: Callable[[Sequence[Any]], tf.Tensor]
) -> None:
    """Changes one LossScaleOptimizer, so that it can train the variables of the class `cls`.

    It unscales their gradients without reading their `overwrite_with_gradient`, and it calls
    `check_finite` on all the gradients in place of its own check.
    """
    original = wrapper._overwrite_variable_with_gradient
    vars(wrapper).update(
        check_finite=check_finite,
        _overwrite_variable_with_gradient=lambda v: not isinstance(v, cls) and original(v),
    )
