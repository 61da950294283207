"""The transform that replaces each value of a weight by its nearest centroid."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _transforms
from weightbook._base import flags
from weightbook._codebooks import Codebook
from weightbook._stacking.settings import GradientAggregation, Settings
from weightbook._stacking.transforms import bundles, gradients, variables
from weightbook._stacking.transforms.gradients import TENSORFLOW
from weightbook._stacking.transforms.indices import StoredIndices
from weightbook._stacking.transforms.starting import FirstCodebooks, trained
from weightbook._stacking.transforms.zeros import FreedZeros, KeptZeros
from weightbook._transforms import Masked
from weightbook.distribute._cluster.variables import assign_each_replica
from weightbook.kernels._codebook_tensors import Codebooks
from weightbook.kernels._index_words import to_words


class ClusteredWeight(_transforms.BundledTransform):
    """Clusters one weight, with a codebook for all of it, for each channel or for each group.

    The latent values and the centroids both train. The indices are computed from them, so each
    replica keeps its own and none is ever sent.

    With `preserve_sparsity`, index 0 stands for a centroid of zero, which is not in the variable
    `centroids`. Exactly the values that the source masks get that index.

    Only `compress` fits groups, and never with a constraint. The groups, scales and
    column factors stay fixed, and so the size of the packed weight does too.

    Attributes:
        is_custom: Whether a layer's own algorithm makes the values, which may not be centroids.
    """

    stage, is_custom = _transforms.Stage.CLUSTERED, False

    def __init__(
        self, source: _transforms.Source, settings: Settings, first: FirstCodebooks
    ) -> None:
        super().__init__(source)
        self.settings, self.spec = settings, settings.spec(self.weight)
        self.has_mask, self._is_trained = settings.preserve_sparsity, trained(settings)
        key, name = self.weight.key, self.weight.key.replace("/", "_")

        # Keras may put off creating a variable, so the first values come from callables.
        @tf.init_scope()
        def first_centroids(shape: Any, dtype: Any) -> tf.Tensor:
            return first.centroids(key)

        self._create_centroids(first_centroids, f"{name}_centroids")
        self.fixed = variables.FixedArrays(self.spec, name)
        self.indices = StoredIndices(self.spec, lambda: first.indices(key), f"{name}_indices")
        if self.has_mask != source.has_mask:
            self.source = KeptZeros(source, self.indices) if self.has_mask else FreedZeros(source)

    def _create_centroids(self, initializer: Any, name: str) -> None:
        shape = *self.spec.arrays()["centroids"].shape[:-1], int(self._is_trained.sum())
        self.centroids = variables.Centroids(
            initializer, shape=shape, dtype=self.spec.dtype, autocast=False, name=name
        )

    # The life of a transform.

    def state(self) -> dict[str, keras.Variable]:
        fixed = self.fixed.by_stored_name()
        return {"centroids": self.centroids, "indices": self.indices.variable} | fixed

    def attach(self) -> None:
        self.centroids.follows = self.weight.variable
        if self.weight.variable.constraint is not None:
            self.centroids.constraint = variables.Projection(self._constrained)

    def bundle_key(self) -> Hashable | None:
        key, settings = bundles.key(self.spec), self.settings
        return key and (key, settings.preserve_sparsity, settings.cluster_gradient_aggregation)

    @classmethod
    def apply_together(
        cls,
        transforms: Sequence["ClusteredWeight"],
        inputs: Sequence[Masked],
        rows: tf.Tensor | None,
        training: bool,
    ) -> list[Masked]:
        first, bundle = transforms[0], bundles.of([each.spec for each in transforms])
        pairs = list(zip(transforms, inputs, strict=True))
        latents = [each.fixed.remove_column_factors(x.values) for each, x in pairs]
        own_codebooks = [each.codebooks(rows) for each in transforms]
        codebooks = bundle.join_codebooks(own_codebooks)
        mask = bundle.join([x.mask for x in inputs]) if first.settings.preserve_sparsity else None
        indices, values = codebooks.snap(bundle.join(latents))

        if training and rows is None:
            words = bundle.split_into_words(first.with_zero_index(indices, mask))
            for each, own_words in zip(transforms, words, strict=True):
                each.indices.variable.assign(own_words)
        elif training:
            first.indices.write_rows(rows, first.with_zero_index(indices, mask), first.search)

        def cluster_sizes() -> tf.Tensor:
            if rows is not None and first.spec.axis is None:  # It has members in the other rows.
                sizes = gradients.cluster_sizes(first.search(), first.spec.clusters, None)
                return sizes[int(mask is not None) :]
            # This leaves out the bundle's padding, as the mask does.
            ones = [tf.ones_like(latent, tf.bool) for latent in latents]
            return codebooks.count(bundle.join(ones) if mask is None else mask, indices)

        def to_centroids(of_values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            sums = codebooks.gradient(_masked(bundle.join(of_values), mask), indices)
            if first.settings.cluster_gradient_aggregation is GradientAggregation.AVG:
                sums = gradients.means(sums, cluster_sizes())
            return bundle.split_centroids(sums)

        centroids = [each.centroids for each in own_codebooks]
        parts = bundle.split(_masked(values, mask))
        parts = gradients.of_clustering(latents, centroids, parts, to_centroids)
        return [
            Masked(each.fixed.apply_column_factors(part), x.mask)
            for (each, x), part in zip(pairs, parts, strict=True)
        ]

    def hint(self) -> Codebook | None:
        return None if self.spec.is_plain else self._codebook(self.spec.blank_indices)

    def describe(self) -> _codebooks.Content:
        return self.codebook()

    # Reading and writing the codebook.

    @flags.uncompiled()
    def codebook(self) -> Codebook:
        """Brings each replica's indices up to date, and reads those of replica 0."""
        assign_each_replica(self.indices.variable, lambda: to_words(self.search()))
        return self._codebook(np.asarray(self.indices.read()))

    def assign(self, codebook: Codebook) -> None:
        """Sets every replica's codebook. The caller sets the latent values."""
        self.assign_centroids(codebook.centroids)
        self.indices.write(tf.constant(codebook.indices, self.indices.dtype))
        self.fixed.assign(codebook)

    def all_centroids(self) -> np.ndarray:
        """Replica 0's centroids, as a `Codebook` has them."""
        return self.spec.to_table(self._with_zero(self.centroids).numpy(), _codebooks.NUMPY)

    def assign_centroids(self, centroids: np.ndarray) -> None:
        """Undoes `all_centroids`."""
        self.centroids.assign(self.spec.from_table(centroids)[..., self._is_trained])

    def takes(self, codebook: Codebook) -> bool:
        """Whether `assign` can take this codebook as it is."""
        if dataclasses.replace(codebook.spec, group_sizes=()) != self.spec:
            return False
        is_zero = codebook.centroids == 0
        only_first_is_zero = is_zero[..., 0].all() and not is_zero[..., 1:].any()
        return bool(only_first_is_zero) or not self.settings.preserve_sparsity

    def _codebook(self, indices: np.ndarray) -> Codebook:
        centroids = self._with_zero(self.centroids).numpy()
        return self.fixed.codebook(centroids=centroids, indices=indices)

    def _with_zero(self, centroids: Any) -> tf.Tensor:
        centroids = tf.convert_to_tensor(centroids)
        if not self.has_mask:
            return centroids
        padded = tf.concat([tf.zeros_like(centroids[..., :1]), centroids], -1)
        return tf.gather(padded, self._is_trained.cumsum() * self._is_trained, axis=-1)

    # Finding the nearest centroids.

    def search(self, rows: tf.Tensor | None = None, centroids: Any = None) -> tf.Tensor:
        """The indices that the latent values have now, or would have with other `centroids`."""
        inputs, codebooks = self.source.read(rows), self.codebooks(rows, centroids)
        # A tie goes to the lowest index, so the padding of a short codebook is never chosen.
        indices = codebooks.nearest(self.fixed.remove_column_factors(inputs.values))
        return self.with_zero_index(indices, inputs.mask)

    def codebooks(self, rows: tf.Tensor | None, centroids: Any = None) -> Codebooks:
        """What the values choose from, without the zero."""
        spec, arrays = self.spec, self.fixed.values()
        centroids = self.centroids.value if centroids is None else centroids

        def of_rows(by_channel: Any) -> tf.Tensor:
            is_whole = rows is None or spec.axis is None
            return tf.convert_to_tensor(by_channel) if is_whole else tf.gather(by_channel, rows)

        if spec.is_plain:
            return Codebooks(of_rows(centroids), spec.axis)
        groups, scales = of_rows(arrays["groups"]), of_rows(arrays["channel_scales"])
        # The reshape makes the gradient dense, so that the optimizer can join it with others.
        table = spec.to_table(self._with_zero(tf.reshape(centroids, [-1])), TENSORFLOW)
        return Codebooks(table[:, 1:] if self.has_mask else table, spec.axis, groups, scales)

    def with_zero_index(self, indices: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        """From indices into the variable `centroids` to those that are stored."""
        indices = tf.cast(indices, self.indices.dtype)
        return indices if mask is None else (indices + 1) * tf.cast(mask, indices.dtype)

    def _constrained(self, centroids: Any) -> tf.Tensor:
        indices = self.search(centroids=centroids)
        constraint, table = self.weight.variable.constraint, self._with_zero(centroids)
        table = gradients.constrained(table, indices, self.spec.axis, constraint)
        return table[..., int(self.has_mask) :]


def _masked(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return values if mask is None else tf.where(mask, values, tf.zeros([], values.dtype))
