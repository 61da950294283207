"""A clustered weight whose channels share a few codebooks, each channel at a scale of its own."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model, distribute, kernels
from weightbook._codebooks import Codebook, Grouping, padded_positions, split_shape
from weightbook._model import Weight
from weightbook.clustering import _algorithm, _kinds
from weightbook.clustering._options import GroupedSettings
from weightbook.clustering._weight import Centroids, ClusteredWeight, OwnVariable


class GroupedWeight(ClusteredWeight):
    """The centroids and latent values train. The groups and scales stay, and so the size does.

    It starts with even steps for centroids, and is there to be assigned or loaded.
    """

    axis: tuple[int, ...]

    def __init__(self, weight: Weight, settings: GroupedSettings) -> None:
        if not can_be_grouped(weight):
            raise ValueError(f"{weight.key} was saved in groups, which it cannot have now.")
        self._describe(weight, settings)
        self.group_bits = settings.group_bits
        along, self._across = split_shape(self.shape, self.axis)
        channels, columns = math.prod(along), math.prod(self._across)
        name = weight.key.replace("/", "_")

        def fixed(role: str, values: np.ndarray) -> keras.Variable:
            return OwnVariable(
                values, dtype=values.dtype, trainable=False, autocast=False, name=f"{name}_{role}"
            )

        self._sizes = 2 ** np.array(self.group_bits)
        steps = [np.linspace(-0.1, 0.1, size, dtype=np.float32) for size in self._sizes]
        self.centroids = Centroids(np.concatenate(steps), autocast=False, name=f"{name}_centroids")
        # Not int32, which TensorFlow keeps in the host's memory.
        self.groups = fixed("groups", np.zeros(channels, np.int64))
        self.scales = fixed("scales", np.ones(channels, np.float32))
        neutral = np.repeat(np.array([[1], [0]], np.float32), columns, 1)
        self.columns = fixed("columns", neutral) if settings.column_factors else None
        words = kernels.word_count(math.prod(self.shape), self._index_dtype)
        self.indices = distribute.replica_local_variable(
            OwnVariable, keras.initializers.Zeros(), (words,), "int64", f"{name}_indices"
        )

    def state(self) -> dict[str, keras.Variable]:
        own = {"groups": self.groups, "scales": self.scales, "columns": self.columns}
        return super().state() | {role: v for role, v in own.items() if v is not None}

    def values(self, store_indices: bool = False) -> tf.Tensor:
        indices, values = self._snapped(self._latent(), self._by_channel())
        if store_indices:
            self.indices.assign(kernels.to_words(indices))
        return values

    def rows(self, ids: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(ids, [-1])
        latent = kernels.checked_gather(_model.latent(self.variable), flat)
        _, rows = self._snapped(latent, self._by_channel(flat))
        return tf.reshape(rows, [*kernels.shape_of(ids), *self.shape[1:]])

    def codebook(self) -> Codebook:
        return dataclasses.replace(self.hint(), indices=super().codebook().indices)

    def hint(self) -> Codebook:
        groups, scales = self.groups.numpy(), self.scales.numpy()
        columns = None if self.columns is None else self.columns.numpy()
        grouping = Grouping(groups.astype("u1"), self.group_bits, scales.astype("f2"), columns)
        return Codebook(self.all_centroids(), np.empty(0), self.axis, grouping)

    def fits(self, codebook: Codebook) -> bool:
        """Whether `assign` takes this codebook."""
        grouping = codebook.grouping
        return (
            grouping is not None
            and (codebook.axis, grouping.bits) == (self.axis, self.group_bits)
            and (grouping.columns is None) == (self.columns is None)
        )

    def assign(self, codebook: Codebook) -> None:
        assert codebook.grouping is not None
        super().assign(codebook)
        self.groups.assign(codebook.grouping.groups.astype(np.int64))
        self.scales.assign(codebook.grouping.scales.astype(np.float32))
        if self.columns is not None:
            self.columns.assign(codebook.grouping.columns)

    def assign_centroids(self, centroids: Any) -> None:
        self.centroids.assign(np.asarray(centroids)[np.arange(self._k) < self._sizes[:, None]])

    def _table(self, centroids: Any) -> tf.Tensor:
        return tf.gather(tf.convert_to_tensor(centroids), padded_positions(self.group_bits))

    def _by_channel(self, channels: tf.Tensor | None = None) -> tf.Tensor:
        """The k centroids of these channels, or of all."""
        groups, scales = map(tf.convert_to_tensor, (self.groups, self.scales))
        if channels is not None:
            groups, scales = tf.gather(groups, channels), tf.gather(scales, channels)
        return tf.gather(tf.identity(self._table(self.centroids)), groups) * scales[:, None]

    def _factors(self) -> list[tf.Tensor]:
        return tf.unstack(tf.reshape(tf.convert_to_tensor(self.columns), [2, *self._across]))

    def _normalised(self, latent: tf.Tensor) -> tf.Tensor:
        if self.columns is None:
            return latent
        scales, offsets = self._factors()
        return (latent - offsets) / scales

    def _current_indices(self, words: Any = None) -> tf.Tensor:
        latent = self._normalised(self._latent())
        return kernels.nearest_centroid(latent, self._by_channel(), self.axis)

    def _snapped(self, latent: tf.Tensor, table: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # A tie goes to the lowest index, so padding is never chosen.
        latent = self._normalised(latent)
        indices, snapped = kernels.snap_to_centroids(latent, table, self.axis)
        values = _algorithm.straight_through(latent, table, indices, snapped, self.axis, None)
        if self.columns is None:
            return indices, values
        scales, offsets = self._factors()
        return indices, values * scales + offsets


def can_be_grouped(weight: Weight) -> bool:
    """Half floats are too coarse to be scaled, and a constraint is not on a shared centroid."""
    variable = weight.variable
    plain = variable.dtype == "float32" and variable.constraint is None
    return plain and _kinds.channel_axes(weight) is not None
