"""The transform that replaces each value of a weight by its nearest centroid."""

import dataclasses
import enum
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model, distribute, kernels
from weightbook._codebooks import Codebook
from weightbook._model import Masked
from weightbook.clustering._settings import CentroidInitialization, GradientAggregation, Settings
from weightbook.clustering._transform import gradients, initializers, variables
from weightbook.clustering._transform.gradients import TENSORFLOW


class Start(enum.Enum):
    """How much work goes into the first centroids and indices."""

    FITTED = enum.auto()  # As the settings ask.
    QUICK = enum.auto()  # Usable, but cheap: a model made from a config is usually loaded next.
    BLANK = enum.auto()  # None at all, for a caller that is about to `assign` a codebook.


class ClusteredWeight(_model.Transform):
    """Clusters one weight, with one codebook or with one for each channel.

    The latent values and the centroids both train. The indices are computed from them, so each
    replica keeps its own and none is ever sent.

    With `preserve_sparsity`, index 0 stands for a centroid of zero, which is not in the variable
    `centroids`. Exactly the values that the source masks get that index.

    Attributes:
        is_custom: Whether a layer's own algorithm makes the values, which may not be centroids.
    """

    is_custom = False

    def __init__(self, source: _model.Source, settings: Settings, start: Start) -> None:
        super().__init__(source)
        self.settings, self.spec = settings, settings.spec(self.weight)
        self._index_dtype = kernels.index_dtype(self.spec.clusters)
        self._zero_centroids = int(settings.preserve_sparsity)
        name = self.weight.key.replace("/", "_")
        # Only `compress` can fit a codebook that is not plain, and it assigns the result.
        blank = start is Start.BLANK or not self.spec.is_plain
        if start is Start.QUICK:
            linear = CentroidInitialization.LINEAR
            settings = dataclasses.replace(settings, cluster_centroids_init=linear)

        # Keras may put off creating a variable, so the first values come from callables.
        @tf.init_scope()
        def first_centroids(shape: Any, dtype: Any) -> tf.Tensor:
            if blank:
                return tf.constant(initializers.even_steps(self.spec)[..., self._zero_centroids :])
            values = source.read().values.numpy()
            return tf.constant(initializers.initial_centroids(values, self.spec.axis, settings))

        @tf.init_scope()
        @kernels.uncompiled()
        def first_indices(shape: Any, dtype: Any) -> tf.Tensor:
            if blank:
                return tf.zeros(shape, dtype)
            values = source.read().values
            mask = tf.not_equal(values, 0) if settings.preserve_sparsity else None
            return kernels.to_words(self._nearest(Masked(values, mask), self._table()))

        self._create_centroids(first_centroids, f"{name}_centroids")
        self._fixed = variables.fixed_arrays(self.spec, name)
        words = kernels.word_count(self.spec.size, self._index_dtype)
        self.indices = distribute.replica_local_variable(
            variables.OwnVariable, first_indices, (words,), "int64", f"{name}_indices"
        )

    def _create_centroids(self, initializer: Any, name: str) -> None:
        *codebooks, length = self.spec.arrays()["centroids"].shape
        shape = *codebooks, length - self._zero_centroids
        self.centroids = variables.Centroids(
            initializer, shape=shape, dtype=self.spec.dtype, autocast=False, name=name
        )

    # The life of a transform.

    def state(self) -> dict[str, keras.Variable]:
        fixed = {variables.STORED_NAMES[role]: v for role, v in self._fixed.items()}
        return {"centroids": self.centroids, "indices": self.indices} | fixed

    def attach(self) -> None:
        self.centroids.follows = self.weight.variable
        if self.weight.variable.constraint is not None:
            self.centroids.constraint = variables.Projection(self._constrained)

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        assert (inputs.mask is not None) == self.settings.preserve_sparsity
        spec, latent, table = self.spec, inputs.values, self._table(rows)
        if inputs.mask is None:
            indices, values = kernels.snap_to_centroids(latent, table, spec.axis)
        else:
            indices = self._nearest(inputs, table)
            table = self._with_zero(table)
            values = kernels.gather_centroids(indices, table, spec.axis)
        if training:
            self._store(indices)

        def cluster_sizes() -> tf.Tensor:
            # One codebook for a whole embedding also has members outside these rows.
            has_others = rows is not None and spec.axis is None
            members = self._current_indices() if has_others else indices
            return gradients.cluster_sizes(members, spec.clusters, spec.axis)

        average = self.settings.cluster_gradient_aggregation is GradientAggregation.AVG
        sizes = cluster_sizes if average else None
        to_centroids = gradients.over_members(spec.clusters, spec.axis, sizes)
        values = gradients.straight_through(latent, table, indices, values, to_centroids)
        return Masked(values, inputs.mask)

    def update(self) -> None:
        super().update()
        self._store(self._current_indices())

    def hint(self) -> Codebook | None:
        return None if self.spec.is_plain else self._codebook(np.broadcast_to(0, self.spec.shape))

    def describe(self) -> _codebooks.Content:
        return self.codebook()

    # Reading and writing the codebook.

    @kernels.uncompiled()
    def codebook(self) -> Codebook:
        """Brings each replica's indices up to date, and reads those of replica 0."""
        distribute.assign_each_replica(
            self.indices, lambda: kernels.to_words(self._current_indices())
        )
        return self._codebook(np.asarray(self.stored_indices()))

    def assign(self, codebook: Codebook) -> None:
        """Sets every replica's codebook. The caller sets the latent values."""
        self.assign_centroids(codebook.centroids)
        self._store(tf.constant(codebook.indices, self._index_dtype))
        for role, variable in self._fixed.items():
            variable.assign(codebook.arrays[role].astype(variable.dtype))

    def all_centroids(self) -> np.ndarray:
        """Replica 0's centroids, as a `Codebook` has them."""
        return self.spec.to_table(self._with_zero(self.centroids).numpy(), _codebooks.NUMPY)

    def assign_centroids(self, centroids: np.ndarray) -> None:
        """Undoes `all_centroids`."""
        self.centroids.assign(self.spec.from_table(centroids)[..., self._zero_centroids :])

    def stored_indices(self) -> tf.Tensor:
        """The indices as the last training call left them."""
        words = tf.convert_to_tensor(self.indices)
        return kernels.from_words(words, self.spec.shape, self._index_dtype)

    def takes(self, codebook: Codebook) -> bool:
        """Whether `assign` can take this codebook as it is."""
        if dataclasses.replace(codebook.spec, group_sizes=()) != self.spec:
            return False
        is_zero = codebook.centroids == 0
        only_first_is_zero = is_zero[..., 0].all() and not is_zero[..., 1:].any()
        return bool(only_first_is_zero) or not self.settings.preserve_sparsity

    def _codebook(self, indices: np.ndarray) -> Codebook:
        arrays = {role: variable.numpy() for role, variable in self._fixed.items()}
        arrays |= {"centroids": self._with_zero(self.centroids).numpy(), "indices": indices}
        return Codebook.from_arrays(self.spec, arrays)

    def _store(self, indices: tf.Tensor) -> None:
        """Inside a replica this writes only that replica's copy."""
        self.indices.assign(kernels.to_words(indices))

    # Finding the nearest centroids.

    def _arrays(self) -> dict[str, Any]:
        fixed = {role: variable.value for role, variable in self._fixed.items()}
        return {"centroids": self.centroids.value} | fixed

    def _table(self, rows: tf.Tensor | None = None) -> tf.Tensor:
        """The centroids that each channel chooses from, without the zero."""
        table = _codebooks.channel_table(self.spec, self._arrays(), TENSORFLOW, rows)
        return tf.convert_to_tensor(table)

    def _with_zero(self, centroids: Any) -> tf.Tensor:
        centroids = tf.convert_to_tensor(centroids)
        if not self.settings.preserve_sparsity:
            return centroids
        return tf.concat([tf.zeros_like(centroids[..., :1]), centroids], -1)

    def _current_indices(self) -> tf.Tensor:
        return self._nearest(self.source.read(), self._table())

    def _nearest(self, inputs: Masked, table: tf.Tensor) -> tf.Tensor:
        indices = tf.cast(self._search(inputs.values, table), self._index_dtype)
        if inputs.mask is None:
            return indices
        return (indices + 1) * tf.cast(inputs.mask, indices.dtype)

    def _search(self, values: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
        return kernels.nearest_centroid(values, table, self.spec.axis)

    def _constrained(self, centroids: Any) -> tf.Tensor:
        indices = self._nearest(self.source.read(), centroids)
        constraint, table = self.weight.variable.constraint, self._with_zero(centroids)
        table = gradients.constrained(table, indices, self.spec.axis, constraint)
        return table[..., self._zero_centroids :]
