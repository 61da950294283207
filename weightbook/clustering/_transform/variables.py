"""The variables of a clustered weight."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._codebooks import Spec

# For each array that does not train: its name in saved models, its type, and its neutral value.
# Groups are not int32, which TensorFlow keeps in the host's memory.
_FIXED = {
    "groups": ("groups", "int64", 0),
    "channel_scales": ("scales", "float32", 1),
    "grid_scales": ("scales", "float32", 1),
    "columns": ("columns", "float32", [[1], [0]]),
}
STORED_NAMES = {role: name for role, (name, _, _) in _FIXED.items()}


class OwnVariable(keras.Variable):
    """A variable that `==` compares with another of its kind by identity.

    Keras's .h5 writer looks for a variable in a list, and comparing values there would fail.
    """

    def __eq__(self, other: object) -> Any:
        return self is other if isinstance(other, OwnVariable) else super().__eq__(other)


class Centroids(OwnVariable):
    """A variable that is frozen whenever the weight that it `follows` is."""

    follows: keras.Variable | None = None

    @property
    def trainable(self) -> bool:
        return self.follows is None or self.follows.trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        pass


@dataclasses.dataclass
class Projection(keras.constraints.Constraint):
    """A function as a `Constraint`, since a variable of Keras 3.12 accepts no plain function."""

    project: Callable[[Any], tf.Tensor]

    def __call__(self, centroids: Any) -> tf.Tensor:
        return self.project(centroids)


def fixed_arrays(spec: Spec, prefix: str) -> dict[str, keras.Variable]:
    """A variable for each array of `spec` other than the centroids and indices, by role."""
    variables = {}
    for role, array in spec.arrays().items():
        if role not in ("centroids", "indices"):
            name, dtype, neutral = _FIXED[role]
            values = np.full(array.shape, neutral, dtype)
            variables[role] = OwnVariable(
                values, dtype=dtype, trainable=False, autocast=False, name=f"{prefix}_{name}"
            )
    return variables
