"""Adds a mask under a clustered weight that is to keep its zeros, or takes one away."""

import tensorflow as tf

from weightbook import _model
from weightbook._model import Masked
from weightbook._stacking.transforms.indices import StoredIndices


class KeptZeros(_model.Transform):
    """Pins some values to zero, so that they get no gradient and join no cluster.

    It needs no variable of its own. Clustering gives index 0 to exactly the masked values, so the
    stored indices are a record of the mask, and saved models have no other.
    """

    stage = _model.Stage.CLUSTERED

    def __init__(self, source: _model.Source, indices: StoredIndices) -> None:
        super().__init__(source)
        self._indices = indices

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        mask = self._indices.are_not_zero(rows)
        return Masked(inputs.values * tf.cast(mask, inputs.values.dtype), mask)


class FreedZeros(_model.Transform):
    """Lets the zeros of a pruned weight join the clusters, for a user who has asked for that."""

    stage = _model.Stage.CLUSTERED

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        return Masked(inputs.values)
