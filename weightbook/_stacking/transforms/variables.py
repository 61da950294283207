"""The variables of a clustered weight."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._codebooks import Codebook, Spec
from weightbook._stacking.transforms.gradients import TENSORFLOW
from weightbook._transforms import OwnVariable

# For each array that does not train: its name in saved models, its type, and its neutral value.
# Groups are not int32, which TensorFlow keeps in the host's memory.
_FIXED = {
    "groups": ("groups", "int64", 0),
    "channel_scales": ("scales", "float32", 1),
    "grid_scales": ("scales", "float32", 1),
    "columns": ("columns", "float32", [[1], [0]]),
}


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


class FixedArrays:
    """A variable for each array of a `Spec` other than the centroids and indices. None trains.

    A grid that lacks the lowest integer of its width has its scales negated here. `load_weights`
    and `tf.train.Checkpoint` bring a file's variables and no config, so this is how a model takes
    on the file's range: it neither clips an older file's -8, nor gives a newer one that integer.
    """

    def __init__(self, spec: Spec, prefix: str) -> None:
        self._spec = spec
        self._by_role: dict[str, keras.Variable] = {}
        for role, array in spec.arrays().items():
            if role not in ("centroids", "indices"):
                name, dtype, neutral = _FIXED[role]
                values = _signed(spec, role, np.full(array.shape, neutral, dtype))
                self._by_role[role] = OwnVariable(
                    values, dtype=dtype, trainable=False, autocast=False, name=f"{prefix}_{name}"
                )

    def spec(self) -> Spec:
        """The Spec that they were made for, with the range of integers that a grid has now."""
        if (scales := self._by_role.get("grid_scales")) is None:
            return self._spec
        lacks_lowest = bool(scales.numpy().flat[0] < 0)
        return dataclasses.replace(self._spec, clusters=2**self._spec.bits - lacks_lowest)

    def by_stored_name(self) -> dict[str, keras.Variable]:
        return {_FIXED[role][0]: variable for role, variable in self._by_role.items()}

    def values(self) -> dict[str, Any]:
        return {role: variable.value for role, variable in self._by_role.items()}

    def assign(self, codebook: Codebook) -> None:
        for role, variable in self._by_role.items():
            values = codebook.arrays[role].astype(variable.dtype)
            variable.assign(_signed(codebook.spec, role, values))

    def codebook(self, **others: np.ndarray) -> Codebook:
        """The codebook that has these arrays, and the `others` by role."""
        spec = self.spec()
        arrays = {role: _signed(spec, role, v.numpy()) for role, v in self._by_role.items()}
        return Codebook.from_arrays(spec, arrays | others)

    def remove_column_factors(self, values: tf.Tensor) -> tf.Tensor:
        return self._spec.remove_column_factors(self.values(), values, TENSORFLOW)

    def apply_column_factors(self, values: tf.Tensor) -> tf.Tensor:
        return self._spec.apply_column_factors(self.values(), values, TENSORFLOW)


def _signed(spec: Spec, role: str, values: np.ndarray) -> np.ndarray:
    """From a codebook's array to its variable's values, and back."""
    return -values if role == "grid_scales" and spec.clusters < 2**spec.bits else values
