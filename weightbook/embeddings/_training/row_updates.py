"""The steps of Keras's optimizers, on some rows of a table. Slots have Keras's names."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import optimizers

Slots = dict[str, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Rule:
    """An optimizer's kind, its slots with their first values, and its step.

    `step(values, gradient, slots, rate, number)` gives the new values, and replaces the entries
    of `slots`. `number` counts the optimizer's steps from 1.
    """

    name: str
    slots: dict[str, float]
    step: Callable[..., tf.Tensor]


def of(optimizer: keras.Optimizer) -> Rule:
    for option in "use_ema", "gradient_accumulation_steps":
        if getattr(optimizer, option):
            raise ValueError(
                f"{option} would touch every row of a table in each step. Pass a table_optimizer "
                "without it."
            )
    for kind, (slots, step) in _RULES.items():
        if type(optimizer).update_step is kind.update_step:
            return Rule(kind.__name__, slots(optimizer), functools.partial(step, optimizer))
    raise ValueError(
        f"{type(optimizer).__name__} cannot update single rows of a table. Pass SGD, Adagrad, "
        "RMSprop, Adam, AdamW or Ftrl as table_optimizer."
    )


def _zeros(**wanted: Any) -> dict[str, float]:
    return {name: 0.0 for name, is_wanted in wanted.items() if is_wanted}


def _sgd(o: Any, values: Any, gradient: Any, slots: Slots, rate: Any, number: Any) -> tf.Tensor:
    change = gradient * -rate
    if not slots:
        return values + change
    momentum = slots["momentum"] = slots["momentum"] * o.momentum + change
    return values + (momentum * o.momentum + change if o.nesterov else momentum)


def _adagrad(o: Any, values: Any, gradient: Any, slots: Slots, rate: Any, number: Any) -> tf.Tensor:
    slots["accumulator"] += tf.square(gradient)
    return values - rate * gradient / tf.sqrt(slots["accumulator"] + o.epsilon)


def _rmsprop(o: Any, values: Any, gradient: Any, slots: Slots, rate: Any, number: Any) -> tf.Tensor:
    spread = slots["velocity"] = o.rho * slots["velocity"] + (1 - o.rho) * tf.square(gradient)
    if o.centered:
        slots["average_gradient"] = o.rho * slots["average_gradient"] + (1 - o.rho) * gradient
        spread -= tf.square(slots["average_gradient"])
    change = rate * gradient / tf.sqrt(spread + o.epsilon)
    if o.momentum > 0:
        change = slots["momentum"] = o.momentum * slots["momentum"] + change
    return values - change


def _adam(o: Any, values: Any, gradient: Any, slots: Slots, rate: Any, number: Any) -> tf.Tensor:
    first, second = (tf.constant(beta, values.dtype) ** number for beta in (o.beta_1, o.beta_2))
    slots["momentum"] += (gradient - slots["momentum"]) * (1 - o.beta_1)
    slots["velocity"] += (tf.square(gradient) - slots["velocity"]) * (1 - o.beta_2)
    velocity = slots["velocity"]
    if o.amsgrad:
        velocity = slots["velocity_hat"] = tf.maximum(slots["velocity_hat"], velocity)
    size = rate * tf.sqrt(1 - second) / (1 - first)
    return values - slots["momentum"] * size / (tf.sqrt(velocity) + o.epsilon)


def _ftrl(o: Any, values: Any, gradient: Any, slots: Slots, rate: Any, number: Any) -> tf.Tensor:
    before = slots["accumulator"] ** -o.learning_rate_power
    slots["accumulator"] += tf.square(gradient)
    after = slots["accumulator"] ** -o.learning_rate_power
    shrunk = gradient + 2 * o.l2_shrinkage_regularization_strength * values
    linear = slots["linear"] = slots["linear"] + (shrunk - (after - before) / rate * values)
    l1, l2 = o.l1_regularization_strength, o.l2_regularization_strength
    return (tf.clip_by_value(linear, -l1, l1) - linear) / ((after + o.beta) / rate + 2 * l2)


_RULES: dict[Any, tuple[Callable[[Any], dict[str, float]], Callable[..., tf.Tensor]]] = {
    optimizers.SGD: (lambda o: _zeros(momentum=o.momentum), _sgd),
    optimizers.Adagrad: (lambda o: {"accumulator": o.initial_accumulator_value}, _adagrad),
    optimizers.RMSprop: (
        lambda o: _zeros(velocity=True, momentum=o.momentum > 0, average_gradient=o.centered),
        _rmsprop,
    ),
    optimizers.Adam: (
        lambda o: _zeros(momentum=True, velocity=True, velocity_hat=o.amsgrad),
        _adam,
    ),
    optimizers.Ftrl: (lambda o: {"accumulator": o.initial_accumulator_value, "linear": 0.0}, _ftrl),
}
