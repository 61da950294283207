"""The transform that rounds a weight to integers, times a scale that follows the weight."""

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _stacking, _transforms
from weightbook._codebooks import Codebook, Spec
from weightbook._transforms import Masked
from weightbook.kernels._xla.grid import largest_magnitudes, nearest_integers, snap_to_grid
from weightbook.quantization._settings import Settings

# For normally distributed values, the steps that lose the least, as multiples of their RMS. With so
# few integers, covering the largest value would round most of the others to zero.
_BEST_STEPS = {2: 1.22, 4: 0.353}
# Values within this share of a step from the integers have been rounded already.
_ON_GRID = 1e-3


class QuantizedWeight(_transforms.Transform):
    """Rounds to the integers from -127 to 127, or -7 to 7, or -1 to 1. It has no variables.

    Rounding keeps zeros, and equal values stay equal wherever they share a scale. A scale for each
    channel also gives the same integers with a BatchNorm folded in as without.
    """

    stage = _transforms.Stage.QUANTIZED

    def __init__(
        self, source: _transforms.Source, settings: Settings, norm: keras.Layer | None
    ) -> None:
        super().__init__(source)
        assert settings.bits is not None
        shape, axis = self.weight.shape, self.weight.channel_axes
        self._spec = Spec.of(_codebooks.grid_scheme(settings.bits), shape, "float32", axis)
        # A grid may have one more integer below zero than above, which is not used.
        self._largest, self._norm = self._spec.integer_range[1], norm
        self.bits = settings.bits
        channels = (axis or ()) if settings.per_channel else ()
        self._shared_axes = [a for a in range(len(shape)) if a not in channels]
        self.reads_rows &= settings.per_channel

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        values = tf.cast(tf.stop_gradient(inputs.values), tf.float32)
        scales = self._scales(values)
        rounded = snap_to_grid(values, scales, -self._largest, self._largest)
        rounded = tf.cast(rounded, inputs.values.dtype)
        return Masked(_transforms.straight_through(inputs.values, rounded), inputs.mask)

    def hint(self) -> Codebook | None:
        content = self.describe()
        return content if isinstance(content, Codebook) and not content.spec.is_plain else None

    def describe(self) -> _codebooks.Content:
        """A clustered weight keeps its codebook, whose indices are narrower than the integers."""
        clustered = _stacking.clustering_in(self.source)
        if clustered is None or clustered.is_custom or self._norm is not None:
            return self.grid() or super().describe()
        book, scales = clustered.codebook(), self._scales(self._final_inputs())
        scales = tf.reshape(scales, [-1, 1] if book.axis else [])
        centroids = self._integers(book.centroids.astype(np.float32), scales) * scales
        return book.with_arrays(centroids=centroids.numpy())

    def grid(self) -> Codebook | None:
        """The integers and each channel's scale, if the weight has channels and is float32."""
        if not _stacking.can_be_on_grid(self.weight):
            return None
        values, spec = self._final_inputs(), self._spec
        scales = self._scales(values)
        indices = self._integers(values, scales).numpy() + spec.zero_index
        arrays = {
            "indices": indices.astype(np.uint8),
            "grid_scales": np.broadcast_to(scales, spec.scales_shape).copy(),
        }
        return Codebook.from_arrays(spec, arrays)

    def _final_inputs(self) -> tf.Tensor:
        return tf.cast(self.source.final_values(), tf.float32)

    def _integers(self, values: tf.Tensor, scales: tf.Tensor) -> tf.Tensor:
        return nearest_integers(values, scales, -self._largest, self._largest)

    def _scales(self, values: tf.Tensor) -> tf.Tensor:
        if self._norm is None:
            return self._scales_as_folded(values)
        factors = tf.reshape(_folded_factors(self._norm), self._spec.channel_shape)
        return self._scales_as_folded(values * factors) / factors

    def _scales_as_folded(self, values: tf.Tensor) -> tf.Tensor:
        axes = self._shared_axes
        largest = largest_magnitudes(values, axes)
        covering = tf.maximum(largest / self._largest, _codebooks.MIN_GRID_SCALE)
        if self.bits not in _BEST_STEPS:
            return covering
        count = tf.maximum(tf.reduce_sum(tf.abs(tf.sign(values)), axes, True), 1)
        best = _BEST_STEPS[self.bits] * tf.sqrt(tf.reduce_sum(values**2, axes, True) / count)
        # Values that are on the grid stay as they are, as when they are loaded from a file.
        steps = values / covering
        is_on_grid = tf.reduce_max(tf.abs(steps - tf.round(steps)), axes, True) < _ON_GRID
        return tf.where(is_on_grid, covering, tf.minimum(covering, best))


def _folded_factors(norm: keras.layers.BatchNormalization) -> tf.Tensor:
    """The size of what a converter multiplies each channel by."""
    factors = tf.math.rsqrt(tf.cast(norm.moving_variance, tf.float32) + norm.epsilon)
    if norm.gamma is not None:
        factors *= tf.abs(tf.cast(norm.gamma, tf.float32))
    return tf.stop_gradient(tf.maximum(factors, _codebooks.MIN_GRID_SCALE))
