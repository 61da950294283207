"""The formulas of Keras's optimizers, for some rows of a table.

Keras's own `update_step` needs a variable of fixed size for the weight and for each slot, so it
cannot be used. To support another optimizer, write its formula here and list it in `_OPTIMIZERS`.
"""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import optimizers

from weightbook.embeddings._table.tracing import Traceable

# The rows of each slot, by Keras's name for the slot.
Slots = dict[str, tf.Tensor]


class Formula(NamedTuple):
    """How one class of optimizer updates rows.

    Attributes:
        apply: `apply(settings, values, grad, slots, lr)` returns the rows' new values, and puts
            the new slots into `slots`.
        settings: The optimizer's attributes that `apply` reads, with spaces in between.
        slots: Takes an optimizer, and returns the initial value of each of its slots.
        rate: Takes an optimizer, its learning rate and the step's number, and returns `lr`.
    """

    apply: Callable[..., tf.Tensor]
    settings: str
    slots: Callable[[Any], dict[str, float]]
    rate: Callable[[Any, tf.Tensor, tf.Tensor], tf.Tensor] = lambda opt, lr, step: lr


class RowUpdate(Traceable):
    """One step of one optimizer, for rows of one type. The scalars are computed only once."""

    traced_fields = "_apply", "_settings", "_rate", "_decay"

    def __init__(self, optimizer: keras.Optimizer, dtype: str) -> None:
        formula = formula_of(optimizer)[1]
        # As Python numbers, on which a formula can branch.
        settings = {name: float(getattr(optimizer, name)) for name in formula.settings.split()}
        self._apply, self._settings = formula.apply, settings
        lr = tf.cast(tf.convert_to_tensor(optimizer.learning_rate), dtype)
        step = tf.cast(tf.convert_to_tensor(optimizer.iterations) + 1, dtype)
        self._rate = formula.rate(optimizer, lr, step)
        self._decay = optimizer.weight_decay * lr if optimizer.weight_decay else None

    def apply(self, values: tf.Tensor, grad: tf.Tensor, slots: Slots) -> tf.Tensor:
        """Returns the rows' new values, and puts the new slots into `slots`."""
        if self._decay is not None:
            values -= values * self._decay
        return self._apply(types.SimpleNamespace(**self._settings), values, grad, slots, self._rate)


def formula_of(optimizer: keras.Optimizer) -> tuple[str, Formula]:
    """The name of the Keras class whose formula it uses, and that formula.

    Raises:
        ValueError: If the optimizer cannot update single rows.
    """
    for option in "use_ema", "gradient_accumulation_steps":
        if getattr(optimizer, option):
            raise ValueError(
                f"{option} would touch every row of a table in each step. Pass a table_optimizer "
                "without it."
            )
    for cls, formula in _OPTIMIZERS.items():
        # This accepts a subclass, such as AdamW, only if it has kept the formula.
        if type(optimizer).update_step is cls.update_step:
            return cls.__name__, formula
    raise ValueError(
        f"{type(optimizer).__name__} cannot update single rows of a table. Pass SGD, Adagrad, "
        "RMSprop, Adam, AdamW or Ftrl as table_optimizer."
    )


def _sgd(opt: Any, values: Any, grad: Any, slots: Slots, lr: Any) -> tf.Tensor:
    change = grad * -lr
    if not slots:
        return values + change
    momentum = slots["momentum"] = slots["momentum"] * opt.momentum + change
    return values + (momentum * opt.momentum + change if opt.nesterov else momentum)


def _adagrad(opt: Any, values: Any, grad: Any, slots: Slots, lr: Any) -> tf.Tensor:
    slots["accumulator"] += tf.square(grad)
    return values - lr * grad / tf.sqrt(slots["accumulator"] + opt.epsilon)


def _rmsprop(opt: Any, values: Any, grad: Any, slots: Slots, lr: Any) -> tf.Tensor:
    variance = slots["velocity"] = opt.rho * slots["velocity"] + (1 - opt.rho) * tf.square(grad)
    if opt.centered:
        slots["average_gradient"] = opt.rho * slots["average_gradient"] + (1 - opt.rho) * grad
        variance -= tf.square(slots["average_gradient"])
    change = lr * grad / tf.sqrt(variance + opt.epsilon)
    if opt.momentum > 0:
        change = slots["momentum"] = opt.momentum * slots["momentum"] + change
    return values - change


def _adam(opt: Any, values: Any, grad: Any, slots: Slots, lr: Any) -> tf.Tensor:
    slots["momentum"] += (grad - slots["momentum"]) * (1 - opt.beta_1)
    slots["velocity"] += (tf.square(grad) - slots["velocity"]) * (1 - opt.beta_2)
    velocity = slots["velocity"]
    if opt.amsgrad:
        velocity = slots["velocity_hat"] = tf.maximum(slots["velocity_hat"], velocity)
    return values - slots["momentum"] * lr / (tf.sqrt(velocity) + opt.epsilon)


def _corrected_for_bias(opt: Any, lr: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    power_1, power_2 = (tf.constant(b, lr.dtype) ** step for b in (opt.beta_1, opt.beta_2))
    return lr * tf.sqrt(1 - power_2) / (1 - power_1)


def _ftrl(opt: Any, values: Any, grad: Any, slots: Slots, lr: Any) -> tf.Tensor:
    before = slots["accumulator"] ** -opt.learning_rate_power
    slots["accumulator"] += tf.square(grad)
    after = slots["accumulator"] ** -opt.learning_rate_power
    with_shrinkage = grad + 2 * opt.l2_shrinkage_regularization_strength * values
    linear = slots["linear"] = slots["linear"] + (with_shrinkage - (after - before) / lr * values)
    l1, l2 = opt.l1_regularization_strength, opt.l2_regularization_strength
    return (tf.clip_by_value(linear, -l1, l1) - linear) / ((after + opt.beta) / lr + 2 * l2)


def _zero_slots(**is_needed: Any) -> dict[str, float]:
    return {name: 0.0 for name in is_needed if is_needed[name]}


_OPTIMIZERS: dict[Any, Formula] = {
    optimizers.SGD: Formula(
        _sgd, "momentum nesterov", lambda opt: _zero_slots(momentum=opt.momentum)
    ),
    optimizers.Adagrad: Formula(
        _adagrad, "epsilon", lambda opt: {"accumulator": opt.initial_accumulator_value}
    ),
    optimizers.RMSprop: Formula(
        _rmsprop,
        "rho centered momentum epsilon",
        lambda opt: _zero_slots(
            velocity=True, momentum=opt.momentum > 0, average_gradient=opt.centered
        ),
    ),
    optimizers.Adam: Formula(
        _adam,
        "beta_1 beta_2 amsgrad epsilon",
        lambda opt: _zero_slots(momentum=True, velocity=True, velocity_hat=opt.amsgrad),
        _corrected_for_bias,
    ),
    optimizers.Ftrl: Formula(
        _ftrl,
        "learning_rate_power beta l1_regularization_strength l2_regularization_strength "
        "l2_shrinkage_regularization_strength",
        lambda opt: {"accumulator": opt.initial_accumulator_value, "linear": 0.0},
    ),
}
