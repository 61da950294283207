"""Carries the result of `top_k` through a functional model.

There, `top_k` is a call of the table's own layer, so that the model saves and copies one table. But
Keras needs all calls of a layer to have equally many outputs, and a lookup has one.
"""

import dataclasses
from typing import Any

import keras
import tensorflow as tf


@dataclasses.dataclass
class Found:
    """Two tensors that Keras takes for one. The symbolic one has the shape and type of `keys`."""

    scores: tf.Tensor
    keys: tf.Tensor


@keras.saving.register_keras_serializable("weightbook")
class SplitTopK(keras.Operation):
    """Takes a `Found` apart."""

    def __init__(self, scores_dtype: str, name: str | None = None) -> None:
        super().__init__(name=name)
        self.scores_dtype = scores_dtype

    def compute_output_spec(self, found: keras.KerasTensor) -> Any:
        return tuple(keras.KerasTensor(found.shape, x) for x in (self.scores_dtype, found.dtype))

    def call(self, found: Found) -> tuple[tf.Tensor, tf.Tensor]:
        return found.scores, found.keys
