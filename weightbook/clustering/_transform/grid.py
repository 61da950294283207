"""The transform that rounds each value of a weight to an integer grid."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model, kernels
from weightbook._codebooks import Codebook
from weightbook._model import Masked
from weightbook.clustering._settings import Settings
from weightbook.clustering._transform import bundles, gradients, variables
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

    def bundle_key(self) -> Hashable:
        return dataclasses.replace(bundles.with_channels(self.spec, 1), column_factors=False)

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        return self.apply_together([self], [inputs], training, rows)[0]

    @classmethod
    def apply_together(
        cls,
        transforms: Sequence["GridWeight"],
        inputs: Sequence[Masked],
        training: bool,
        rows: tf.Tensor | None = None,
    ) -> list[Masked]:
        """`rows` needs a single transform."""
        specs, pairs = (
            [each.spec for each in transforms],
            list(zip(transforms, inputs, strict=True)),
        )
        bundle = bundles.of(specs)
        spec = bundles.with_channels(specs[0], sum(each.channels for each in specs))
        latent = bundle.join([each.normalized(x.values) for each, x in pairs])
        scales = bundle.join([each.scales(rows) for each in transforms])
        values = kernels.snap_to_grid(*_broadcasting(spec, latent, scales, rows), spec.bits)
        parts = bundle.split(tf.reshape(values, kernels.shape_of(latent)))
        return [
            Masked(gradients.straight_through(x.values, each.denormalized(part)), x.mask)
            for (each, x), part in zip(pairs, parts, strict=True)
        ]

    def hint(self) -> Codebook:
        return self._codebook(np.broadcast_to(0, self.spec.shape))

    def describe(self) -> Codebook:
        return self.codebook()

    def codebook(self) -> Codebook:
        latent = self.normalized(self.source.read().values)
        operands = _broadcasting(self.spec, latent, self.scales())
        integers = kernels.nearest_integers(*operands, self.spec.bits)
        indices = tf.cast(integers + self.spec.clusters // 2, tf.uint8)
        return self._codebook(indices.numpy().reshape(self.spec.shape))

    def assign(self, codebook: Codebook) -> None:
        """Sets every replica's scales. The caller sets the latent values."""
        for role, variable in self._fixed.items():
            variable.assign(codebook.arrays[role].astype(variable.dtype))

    def takes(self, codebook: Codebook) -> bool:
        return codebook.spec == self.spec

    def scales(self, rows: tf.Tensor | None = None) -> tf.Tensor:
        scales = self._fixed["grid_scales"].value
        return tf.convert_to_tensor(scales) if rows is None else tf.gather(scales, rows)

    def normalized(self, values: tf.Tensor) -> tf.Tensor:
        return _codebooks.remove_column_factors(self.spec, self._arrays(), values, TENSORFLOW)

    def denormalized(self, values: tf.Tensor) -> tf.Tensor:
        return _codebooks.apply_column_factors(self.spec, self._arrays(), values, TENSORFLOW)

    def _arrays(self) -> dict[str, Any]:
        return {role: variable.value for role, variable in self._fixed.items()}

    def _codebook(self, indices: np.ndarray) -> Codebook:
        arrays = {role: variable.numpy() for role, variable in self._fixed.items()}
        return Codebook.from_arrays(self.spec, arrays | {"indices": indices})


def _broadcasting(
    spec: _codebooks.Spec, values: tf.Tensor, scales: tf.Tensor, rows: tf.Tensor | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """The values and their scales, in shapes that broadcast together."""
    shapes = [shape if rows is None else (-1, *shape[1:]) for shape in spec.split_shapes]
    return tf.reshape(values, shapes[0]), tf.reshape(scales, shapes[1])
