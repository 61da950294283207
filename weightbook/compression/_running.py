"""Calls a model with other tensors in place of some weights, and leaves it as it was."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from weightbook import _model
from weightbook._model import Weight
from weightbook.compression import _objective


def outputs(model: keras.Model, x: Any, values: Mapping[Weight, tf.Tensor]) -> list[tf.Tensor]:
    """The floating-point outputs at inference, with `values` read in place of those weights."""
    replacements = [_model.Replacement(w, _constant_function(v)) for w, v in values.items()]
    with _model.replaceable(model, replacements), _model.substituted(replacements):
        return _objective.floats(model(x, training=False))


def _constant_function(value: tf.Tensor) -> Any:
    return lambda: value
