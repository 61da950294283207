"""Calls a model with other tensors in place of its weights."""

import dataclasses
from collections.abc import Callable

import keras
import tensorflow as tf

from weightbook._model.structure import walking


@dataclasses.dataclass(frozen=True)
class Replacement:
    """Makes the tensor that stands for a weight in the exported graph."""

    weight: walking.Weight
    make: Callable[[], tf.Tensor]
    decodes_rows = False

    @property
    def key(self) -> str:
        return self.weight.key

    @property
    def variable(self) -> keras.Variable:
        return self.weight.variable

    def values(self, store_indices: bool = False) -> tf.Tensor:
        return self.make()
