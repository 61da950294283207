"""One interface to the search and the centroid gradient, whether or not channels share codebooks.

Where they do, each channel multiplies its group's codebook by its own scale. The kernels never make
that table for each channel, which can be larger than the weight.
"""

import dataclasses

import tensorflow as tf

from weightbook.kernels import _centroids, _dispatch, _layout
from weightbook.kernels._layout import Axis
from weightbook.kernels._triton import jobs
from weightbook.kernels._xla import gather as xla_gather


@dataclasses.dataclass(frozen=True)
class Codebooks:
    """The codebooks of a tensor. With groups, it must be float32, and k at most 256.

    Attributes:
        centroids: As in `nearest_centroid` or, with groups, of shape `[groups, k]`.
        axis: As in `nearest_centroid`.
        groups: For each channel along `axis`, its row of `centroids`.
        scales: For each channel, the factor for that row. It goes with `groups`.
    """

    centroids: tf.Tensor
    axis: Axis
    groups: tf.Tensor | None = None
    scales: tf.Tensor | None = None

    def nearest(self, values: tf.Tensor) -> tf.Tensor:
        """The index of the centroid that is nearest to each value over its channel's scale."""
        return self._snap(values, gather=False)[0]

    def snap(self, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The result of `nearest`, and those centroids times the scales."""
        indices, snapped = self._snap(values, gather=True)
        return indices, snapped

    def gradient(self, gradient: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        """The gradient of `centroids`, given that of the values from `snap`."""
        if self.groups is None:
            k = self.centroids.shape[-1]
            return _centroids.centroid_gradient(gradient, indices, k, self.axis)
        layout, (count, k) = _layout.layout_of(indices, self.axis), self.centroids.shape
        operands = [_layout.reshaped(tensor, layout) for tensor in (gradient, indices)]
        versions = jobs.centroid_gradient_in_groups, xla_gather.centroid_gradient_in_groups
        return _dispatch.run(*versions, *operands, self.groups, self.scales, count=count, k=k)[0]

    def count(self, counted: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        """How many members of each cluster are true in `counted`. Any scales must be one."""
        # Not int32, which TensorFlow keeps in the host's memory.
        dtype = tf.int64 if self.groups is None else tf.float32
        return self.gradient(tf.cast(counted, dtype), indices)

    def _snap(self, values: tf.Tensor, gather: bool) -> list[tf.Tensor]:
        grouping = () if self.groups is None else (self.groups, self.scales)
        return _centroids.snap(values, self.centroids, self.axis, *grouping, gather=gather)
