"""The search and the centroid gradient where groups of channels share a codebook.

Each channel multiplies its group's codebook by its own scale. These functions never make that
table for each channel, which can be larger than the weight.
"""

import dataclasses

import tensorflow as tf

from weightbook.kernels import _dispatch, _layout
from weightbook.kernels._layout import Axis
from weightbook.kernels._triton import jobs
from weightbook.kernels._xla import gather as xla_gather
from weightbook.kernels._xla import nearest as xla_nearest


@dataclasses.dataclass(frozen=True)
class GroupedCodebooks:
    """Codebooks for a float32 tensor, of at most 256 centroids each.

    Attributes:
        centroids: Shape `[groups, k]`.
        groups: For each channel along `axis`, its row of `centroids`.
        scales: For each channel, the factor for that row.
        axis: As in `nearest_centroid`.
    """

    centroids: tf.Tensor
    groups: tf.Tensor
    scales: tf.Tensor
    axis: Axis

    def nearest(self, values: tf.Tensor) -> tf.Tensor:
        """The index of the centroid that is nearest to each value over its channel's scale."""
        return self._snap(values, gather=False)[0]

    def snap(self, values: tf.Tensor) -> list[tf.Tensor]:
        """The result of `nearest`, and those centroids times the scales."""
        return self._snap(values, gather=True)

    def gradient(self, gradient: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        """The gradient of `centroids`, given that of the values from `snap`."""
        layout, (count, k) = _layout.layout_of(indices, self.axis), self.centroids.shape
        operands = [_layout.reshaped(tensor, layout) for tensor in (gradient, indices)]
        versions = jobs.centroid_gradient_in_groups, xla_gather.centroid_gradient_in_groups
        return _dispatch.run(*versions, *operands, self.groups, self.scales, count=count, k=k)[0]

    def _snap(self, values: tf.Tensor, gather: bool) -> list[tf.Tensor]:
        laid_out = _layout.reshaped(values, _layout.layout_of(values, self.axis))
        operands = laid_out, self.centroids, self.groups, self.scales
        versions = jobs.snap_in_groups, xla_nearest.snap_in_groups
        results = _dispatch.run(*versions, *operands, gather=gather)
        return [tf.reshape(result, _layout.shape_of(values)) for result in results]
