"""The mask that `preserve_sparsity` puts under a clustered weight."""

from collections.abc import Callable

import tensorflow as tf

from weightbook import _model, kernels
from weightbook._model import Masked


class KeptZeros(_model.Transform):
    """Pins some values to zero, so that they get no gradient and join no cluster.

    It needs no variable of its own. Clustering gives index 0 to exactly the masked values, so the
    stored indices are a record of the mask, and saved models have no other.
    """

    def __init__(self, source: _model.Source, stored_indices: Callable[[], tf.Tensor]) -> None:
        super().__init__(source)
        self._stored_indices = stored_indices

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        indices = self._stored_indices()
        mask = tf.cast(indices if rows is None else kernels.checked_gather(indices, rows), tf.bool)
        return Masked(inputs.values * tf.cast(mask, inputs.values.dtype), mask)
