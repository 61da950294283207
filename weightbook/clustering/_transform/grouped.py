"""A clustered weight whose channels share codebooks in groups, each with a scale of its own."""

import tensorflow as tf

from weightbook import _codebooks, kernels
from weightbook._model import Masked
from weightbook.clustering._transform import gradients
from weightbook.clustering._transform.gradients import TENSORFLOW
from weightbook.clustering._transform.weight import ClusteredWeight


class GroupedWeight(ClusteredWeight):
    """Only `compress` fits such a weight, and never with a mask or a constraint.

    Its groups, scales and column factors stay fixed, and so the size of the packed weight does too.
    """

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        codebooks, latent = self._codebooks(rows), self._normalized(inputs.values)
        indices, values = codebooks.snap(latent)
        if training:
            self._store(indices)
        centroids = codebooks.centroids
        values = gradients.straight_through(latent, centroids, indices, values, codebooks.gradient)
        return Masked(
            _codebooks.apply_column_factors(self.spec, self._arrays(), values, TENSORFLOW)
        )

    def _current_indices(self) -> tf.Tensor:
        # A tie goes to the lowest index, so the padding of a short codebook is never chosen.
        return self._codebooks(None).nearest(self._normalized(self.source.read().values))

    def _normalized(self, values: tf.Tensor) -> tf.Tensor:
        return _codebooks.remove_column_factors(self.spec, self._arrays(), values, TENSORFLOW)

    def _codebooks(self, rows: tf.Tensor | None) -> kernels.GroupedCodebooks:
        arrays = self._arrays()
        groups, scales = (
            tf.convert_to_tensor(arrays[role]) if rows is None else tf.gather(arrays[role], rows)
            for role in ("groups", "channel_scales")
        )
        centroids = self.spec.to_table(arrays["centroids"], TENSORFLOW)
        return kernels.GroupedCodebooks(centroids, groups, scales, self.spec.axis)
