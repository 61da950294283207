"""Adds a mask under a clustered weight that is to keep its zeros, or takes one away."""

import tensorflow as tf

from weightbook import _transforms
from weightbook._stacking.transforms.indices import StoredIndices
from weightbook._transforms import Masked


class KeptZeros(_transforms.Transform):
    """Pins some values to zero, so that they get no gradient and join no cluster.

    It needs no variable of its own. Clustering gives index 0 to exactly the masked values, so the
    stored indices are a record of the mask, and saved models have no other.
    """

    stage = _transforms.Stage.CLUSTERED

    def __init__(self, source: _transforms.Source, indices: StoredIndices) -> None:
        super().__init__(source)
        self._indices = indices

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        mask = self._indices.are_not_zero(rows)
        return Masked(inputs.values * tf.cast(mask, inputs.values.dtype), mask)


class FreedZeros(_transforms.Transform):
    """Lets the zeros of a pruned weight join the clusters, for a user who has asked for that."""

    stage = _transforms.Stage.CLUSTERED

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        return Masked(inputs.values)
