"""Lets `LossScaleOptimizer` handle variables whose gradients must stay sparse."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook._compat import wrapping


def wrappers_of(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Each LossScaleOptimizer around it. `compile` adds one by itself, and does not tell it so."""
    every = wrapping.instances_of(keras.optimizers.LossScaleOptimizer)
    return [each for each in every if getattr(each, "inner_optimizer", None) is optimizer]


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
