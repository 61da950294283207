"""The transform that rounds each value of a weight to an integer grid."""

import dataclasses
from collections.abc import Hashable, Sequence

import keras
import tensorflow as tf

from weightbook import _codebooks, _transforms
from weightbook._codebooks import Codebook
from weightbook._stacking.settings import Settings
from weightbook._stacking.transforms import bundles, variables
from weightbook._transforms import Masked
from weightbook.kernels._layout import shape_of
from weightbook.kernels._xla.grid import nearest_integers, snap_to_grid


class GridWeight(_transforms.BundledTransform):
    """Keeps a weight on the grid that `compress` fitted.

    The latent values train, and the scales stay fixed. Rounding is cheap enough to repeat in each
    call, so there is no variable for the indices. The methods that read and write the codebook
    are those of `ClusteredWeight`.
    """

    stage, is_custom = _transforms.Stage.CLUSTERED, False

    def __init__(self, source: _transforms.Source, settings: Settings) -> None:
        super().__init__(source)
        self.settings, spec = settings, settings.spec(self.weight)
        # A traced call must suit either range, since loading weights can change it.
        self.widest = _with_every_integer(spec)
        self.fixed = variables.FixedArrays(spec, self.weight.key.replace("/", "_"))

    @property
    def spec(self) -> _codebooks.Spec:
        return self.fixed.spec()

    def state(self) -> dict[str, keras.Variable]:
        return self.fixed.by_stored_name()

    def bundle_key(self) -> Hashable:
        return dataclasses.replace(bundles.with_channels(self.widest, 1), column_factors=False)

    @classmethod
    def apply_together(
        cls,
        transforms: Sequence["GridWeight"],
        inputs: Sequence[Masked],
        rows: tf.Tensor | None,
        training: bool,
    ) -> list[Masked]:
        specs = [each.widest for each in transforms]
        pairs = list(zip(transforms, inputs, strict=True))
        bundle = bundles.of(specs)
        spec = bundles.with_channels(specs[0], sum(each.channels for each in specs))
        latent = bundle.join([each.fixed.remove_column_factors(x.values) for each, x in pairs])
        scales = bundle.join([each.scales(rows) for each in transforms])
        values = snap_to_grid(*_operands(spec, latent, scales, rows))
        parts = bundle.split(tf.reshape(values, shape_of(latent)))
        return [
            Masked(
                _transforms.straight_through(x.values, each.fixed.apply_column_factors(part)),
                x.mask,
            )
            for (each, x), part in zip(pairs, parts, strict=True)
        ]

    def hint(self) -> Codebook:
        return self.fixed.codebook(indices=self.spec.blank_indices)

    def describe(self) -> Codebook:
        return self.codebook()

    def codebook(self) -> Codebook:
        spec, latent = self.spec, self.fixed.remove_column_factors(self.source.read().values)
        integers = nearest_integers(*_operands(self.widest, latent, self.scales()))
        indices = tf.cast(integers + spec.zero_index, tf.uint8)
        return self.fixed.codebook(indices=indices.numpy().reshape(spec.shape))

    def assign(self, codebook: Codebook) -> None:
        """Sets every replica's scales. The caller sets the latent values."""
        self.fixed.assign(codebook)

    def takes(self, codebook: Codebook) -> bool:
        return _with_every_integer(codebook.spec) == self.widest

    def scales(self, rows: tf.Tensor | None = None) -> tf.Tensor:
        scales = self.fixed.values()["grid_scales"]
        return tf.convert_to_tensor(scales) if rows is None else tf.gather(scales, rows)


def _with_every_integer(spec: _codebooks.Spec) -> _codebooks.Spec:
    return dataclasses.replace(spec, clusters=2**spec.bits)


def _operands(
    widest: _codebooks.Spec, values: tf.Tensor, scales: tf.Tensor, rows: tf.Tensor | None = None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, int]:
    """The arguments of `kernels.nearest_integers`. `scales` are signed, as in `FixedArrays`."""
    shapes = [shape if rows is None else (-1, *shape[1:]) for shape in widest.split_shapes]
    values, scales = tf.reshape(values, shapes[0]), tf.reshape(scales, shapes[1])
    lowest, highest = widest.integer_range
    return values, tf.abs(scales), tf.where(scales < 0, lowest + 1.0, float(lowest)), highest
