"""TensorFlow's private names for what a gradient depends on."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import tape  # noqa: TID251


def note_reads(variables: Iterable[Any]) -> None:
    """Tells tapes and `tf.custom_gradient` that these variables are used, and adds no op."""
    for variable in variables:
        if isinstance(variable, tf.Variable) and variable.trainable:
            tape.variable_accessed(variable)


def first_with_gradient(inputs: list[tf.Tensor], name: str) -> tf.Tensor:
    """The first input, as the result of an op whose gradient has been registered under this name.

    With `tf.custom_gradient`, every graph that it is used in would stay in memory for good.
    """
    with tf.compat.v1.get_default_graph().gradient_override_map({"IdentityN": name}):
        first = tf.identity_n(inputs)[0]
    tf.__internal__.record_gradient(name, inputs, (), [first])  # noqa: TID251
    return first
