"""The transform that rounds each value of a weight to an integer grid."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model, kernels
from weightbook._codebooks import Codebook
from weightbook._model import Masked
from weightbook.clustering._settings import Settings
from weightbook.clustering._transform import variables
from weightbook.clustering._transform.gradients import TENSORFLOW


class GridWeight(_model.Transform):
    """Keeps a weight on the grid that `compress` fitted.

    The latent values train, and the scales stay fixed. Rounding is cheap enough to repeat in each
    call, so there is no variable for the indices. The methods that read and write the codebook
    are those of `ClusteredWeight`.
    """

    is_custom = False

    def __init__(self, source: _model.Source, settings: Settings) -> None:
        super().__init__(source)
        self.settings, self.spec = settings, settings.spec(self.weight)
        self._fixed = variables.fixed_arrays(self.spec, self.weight.key.replace("/", "_"))

    def state(self) -> dict[str, keras.Variable]:
        return {variables.STORED_NAMES[role]: v for role, v in self._fixed.items()}

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        integers, scales = self._round(inputs.values, rows)
        values = tf.reshape(integers * scales, kernels.shape_of(inputs.values))
        values = _codebooks.apply_column_factors(self.spec, self._arrays(), values, TENSORFLOW)
        # This adds an exact zero, through which the latent values get the gradient of the result.
        through = inputs.values - tf.stop_gradient(inputs.values)
        return Masked(tf.stop_gradient(values) + through, inputs.mask)

    def hint(self) -> Codebook:
        return self._codebook(np.broadcast_to(0, self.spec.shape))

    def describe(self) -> Codebook:
        return self.codebook()

    def codebook(self) -> Codebook:
        integers, _ = self._round(self.source.read().values, None)
        indices = tf.cast(integers + self.spec.clusters // 2, tf.uint8)
        return self._codebook(indices.numpy().reshape(self.spec.shape))

    def assign(self, codebook: Codebook) -> None:
        """Sets every replica's scales. The caller sets the latent values."""
        for role, variable in self._fixed.items():
            variable.assign(codebook.arrays[role].astype(variable.dtype))

    def takes(self, codebook: Codebook) -> bool:
        return codebook.spec == self.spec

    def _round(self, values: tf.Tensor, rows: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
        """The nearest integers as floats, and their scales, in shapes that broadcast together."""
        arrays = self._arrays()
        scales, (shape, scales_shape) = arrays["grid_scales"], self.spec.split_shapes
        if rows is not None:
            scales = tf.gather(scales, rows)
            shape, scales_shape = (-1, *shape[1:]), (-1, *scales_shape[1:])
        scales = tf.reshape(scales, scales_shape)
        values = _codebooks.remove_column_factors(self.spec, arrays, values, TENSORFLOW)
        # On a GPU, a row that is out of range has a scale of zero.
        integers = tf.round(tf.math.divide_no_nan(tf.reshape(values, shape), scales))
        # Adding zero turns -0.0 into 0.0, which is what decoding gives.
        return tf.clip_by_value(integers, *_codebooks.integer_range(self.spec.bits)) + 0.0, scales

    def _arrays(self) -> dict[str, Any]:
        return {role: variable.value for role, variable in self._fixed.items()}

    def _codebook(self, indices: np.ndarray) -> Codebook:
        arrays = {role: variable.numpy() for role, variable in self._fixed.items()}
        return Codebook.from_arrays(self.spec, arrays | {"indices": indices})
