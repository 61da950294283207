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
