"""One clustered weight: its centroids, its indices, and the values that they give."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model, distribute, kernels
from weightbook._codebooks import Codebook
from weightbook._model import Weight
from weightbook.clustering import _algorithm, _initialisers, _kinds
from weightbook.clustering._options import CentroidInitialization, GradientAggregation, Settings


class OwnVariable(keras.Variable):
    """Equals another variable only if it is that one. Keras's .h5 writer looks for it in a list."""

    def __eq__(self, other: object) -> Any:
        return self is other if isinstance(other, OwnVariable) else super().__eq__(other)


class Centroids(OwnVariable):
    """A variable that is frozen whenever the weight that it stands for is."""

    follows: keras.Variable | None = None

    @property
    def trainable(self) -> bool:
        return self.follows is None or self.follows.trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        pass


@dataclasses.dataclass
class _Projection(keras.constraints.Constraint):
    """A function as a constraint. In Keras 3.12 a variable accepts no other kind."""

    project: Callable[[Any], tf.Tensor]

    def __call__(self, centroids: Any) -> tf.Tensor:
        return self.project(centroids)


class ClusteredWeight:
    """The state that clustering adds to a variable.

    The variable keeps its float values, called latent here. Training moves them,
    and their nearest centroids are what the model computes with.

    With `preserve_sparsity`, index 0 stands for a centroid of zero that is not stored in
    `centroids`. No value enters or leaves that cluster, so the indices are also the mask.
    """

    _algorithm: "_algorithm.ClusteringAlgorithm | None" = None

    def __init__(self, weight: Weight, settings: Settings, placeholder: bool = False) -> None:
        """Creates the variables. `placeholder` skips the search for ones about to be loaded."""
        self._describe(weight, settings)
        if placeholder:
            linear = CentroidInitialization.LINEAR
            settings = dataclasses.replace(settings, cluster_centroids_init=linear)

        # Keras may put off creating a variable, so the values come from callables.
        @tf.init_scope()
        def first_centroids(shape: Any, dtype: Any) -> tf.Tensor:
            values = self._latent().numpy()
            return tf.constant(_initialisers.initial_centroids(values, self.axis, settings))

        @tf.init_scope()
        @kernels.uncompiled()
        def first_indices(shape: Any, dtype: Any) -> tf.Tensor:
            latent = self._latent()
            kept = tf.not_equal(latent, 0) if settings.preserve_sparsity else None
            return kernels.to_words(self._assign(latent, self.centroids, kept))

        name = weight.key.replace("/", "_")
        channels = [math.prod(self.shape[a] for a in self.axis)] if self.axis else []
        self.centroids = Centroids(
            first_centroids,
            shape=(*channels, self._k - settings.preserve_sparsity),
            dtype=weight.variable.dtype,
            autocast=False,
            name=f"{name}_centroids",
        )
        self._algorithm = _custom_algorithm(weight, self.centroids, settings)
        words = kernels.word_count(math.prod(self.shape), self._index_dtype)
        self.indices = distribute.replica_local_variable(
            OwnVariable, first_indices, (words,), "int64", f"{name}_indices"
        )

    def _describe(self, weight: Weight, settings: Settings) -> None:
        self.key, self.variable, self.settings = weight.key, weight.variable, settings
        self.shape = tuple(weight.variable.shape)
        self.axis = _kinds.channel_axes(weight) if settings.cluster_per_channel else None
        self._is_looked_up = _kinds.is_looked_up(weight)
        self._k = settings.number_of_clusters
        self._index_dtype = kernels.index_dtype(self._k)

    def state(self) -> dict[str, keras.Variable]:
        """The variables for a wrapper to hold, by role."""
        return {"centroids": self.centroids, "indices": self.indices}

    def attach(self) -> None:
        """Ties the centroids to the variable, which until now was only read."""
        self.centroids.follows = self.variable
        if self.variable.constraint is not None:
            self.centroids.constraint = _Projection(self._constrained)
        _model.hook(self.variable, self)

    @property
    def is_custom(self) -> bool:
        """Whether a layer's own algorithm makes the values, which may then not be centroids."""
        return self._algorithm is not None

    @property
    def decodes_rows(self) -> bool:
        """Whether to wait for a lookup, and then decode only its rows."""
        return self._is_looked_up and not self.is_custom

    def values(self, store_indices: bool = False) -> tf.Tensor:
        """The clustered values. Gradients reach the latent values and the centroids."""
        latent, kept = self._latent(), self._kept()
        indices, snapped = self._snap(latent, self.centroids, kept)
        if store_indices:
            self.indices.assign(kernels.to_words(indices))
        if self._algorithm is None:
            sizes = functools.partial(_algorithm.cluster_sizes, indices, self._k, self.axis)
            return self._trainable(latent, self.centroids, indices, snapped, kept, sizes)
        if kept is None:
            return self._algorithm.get_clustered_weight(tf.cast(indices, tf.int64), latent)
        shifted = tf.maximum(tf.cast(indices, tf.int64) - 1, 0)
        values = self._algorithm.get_clustered_weight(shifted, latent)
        return tf.where(kept, values, tf.zeros_like(values))

    def rows(self, ids: tf.Tensor) -> tf.Tensor:
        """`tf.gather(self.values(), ids)`, at the cost of those rows alone."""
        flat = tf.reshape(ids, [-1])
        latent = kernels.checked_gather(_model.latent(self.variable), flat)
        kept = self._kept(rows=flat)
        centroids = self.centroids if self.axis is None else tf.gather(self.centroids.value, flat)
        indices, snapped = self._snap(latent, centroids, kept)

        def sizes() -> tf.Tensor:
            members = self._current_indices() if self.axis is None else indices
            return _algorithm.cluster_sizes(members, self._k, self.axis)

        rows = self._trainable(latent, centroids, indices, snapped, kept, sizes)
        return tf.reshape(rows, [*kernels.shape_of(ids), *self.shape[1:]])

    def store_indices(self) -> None:
        """Brings the indices of the calling replica up to date."""
        self.indices.assign(kernels.to_words(self._current_indices()))

    @kernels.uncompiled()
    def final_values(self) -> tf.Tensor:
        """`values`, for a caller that needs them only once."""
        return self.values()

    @kernels.uncompiled()
    def codebook(self) -> Codebook:
        """Brings each replica's indices up to date, and reads those of replica 0."""
        distribute.update_each_replica(
            self.indices, lambda words: kernels.to_words(self._current_indices(words))
        )
        indices = self._unpack(self.indices)
        return Codebook(self.all_centroids(), np.asarray(indices), self.axis)

    def hint(self) -> Codebook | None:
        """What an exporter could not find from the values alone. See `_hints`."""
        return None

    def all_centroids(self) -> np.ndarray:
        """Replica 0's k centroids."""
        return self._table(self.centroids).numpy()

    def assign(self, codebook: Codebook) -> None:
        """Sets every replica's centroids and indices. The caller sets the latent values."""
        self.assign_centroids(codebook.centroids)
        self.indices.assign(kernels.to_words(tf.constant(codebook.indices, self._index_dtype)))

    def assign_centroids(self, centroids: Any) -> None:
        """Takes all k centroids, as a `Codebook` has them."""
        self.centroids.assign(centroids[..., int(self.settings.preserve_sparsity) :])

    def _latent(self) -> tf.Tensor:
        return tf.convert_to_tensor(_model.latent(self.variable))

    def _unpack(self, words: Any) -> tf.Tensor:
        return kernels.from_words(tf.convert_to_tensor(words), self.shape, self._index_dtype)

    def _kept(self, words: Any = None, rows: tf.Tensor | None = None) -> tf.Tensor | None:
        """Which values are not pinned to zero, or None if none are pinned."""
        if not self.settings.preserve_sparsity:
            return None
        indices = self._unpack(self.indices if words is None else words)
        return tf.cast(indices if rows is None else kernels.checked_gather(indices, rows), tf.bool)

    def _current_indices(self, words: Any = None) -> tf.Tensor:
        return self._assign(self._latent(), self.centroids, self._kept(words))

    def _table(self, centroids: Any) -> tf.Tensor:
        """All k centroids."""
        centroids = tf.convert_to_tensor(centroids)
        if not self.settings.preserve_sparsity:
            return centroids
        return tf.concat([tf.zeros_like(centroids[..., :1]), centroids], -1)

    def _assign(self, latent: tf.Tensor, centroids: Any, kept: tf.Tensor | None) -> tf.Tensor:
        if self._algorithm is None:
            indices = kernels.nearest_centroid(latent, centroids, self.axis)
        else:
            indices = self._algorithm.get_pulling_indices(latent)
        indices = tf.cast(indices, self._index_dtype)
        return indices if kept is None else (indices + 1) * tf.cast(kept, indices.dtype)

    def _snap(self, latent: tf.Tensor, centroids: Any, kept: tf.Tensor | None) -> tuple[Any, Any]:
        """The indices and, unless a layer's own algorithm makes the values, their centroids."""
        if kept is None and self._algorithm is None:
            return kernels.snap_to_centroids(latent, centroids, self.axis)
        indices = self._assign(latent, centroids, kept)
        if self._algorithm is not None:
            return indices, None
        return indices, kernels.gather_centroids(indices, self._table(centroids), self.axis)

    def _trainable(
        self,
        latent: tf.Tensor,
        centroids: Any,
        indices: tf.Tensor,
        snapped: tf.Tensor,
        kept: tf.Tensor | None,
        sizes: Callable[[], tf.Tensor],
    ) -> tf.Tensor:
        if kept is not None:
            latent = latent * tf.cast(kept, latent.dtype)  # For its effect on the gradient.
        average = self.settings.cluster_gradient_aggregation is GradientAggregation.AVG
        table = self._table(centroids)
        return _algorithm.straight_through(
            latent, table, indices, snapped, self.axis, sizes if average else None
        )

    def _constrained(self, centroids: Any) -> tf.Tensor:
        """Moves each centroid by as much as the weight's constraint would move its members."""
        table = self._table(centroids)
        indices = self._assign(self._latent(), centroids, self._kept())
        values = kernels.gather_centroids(indices, table, self.axis)
        allowed = self.variable.constraint(values) if self.variable.constraint else values
        # In float64, the mean of equal moves is exact.
        moves = tf.cast(allowed - values, tf.float64)
        sums = kernels.centroid_gradient(moves, indices, self._k, self.axis)
        sizes = _algorithm.cluster_sizes(indices, self._k, self.axis)
        table += tf.cast(sums / tf.cast(tf.maximum(sizes, 1), sums.dtype), table.dtype)
        # Makes a bound such as NonNeg exact, also for a centroid that has no members yet.
        table = tf.clip_by_value(table, tf.reduce_min(allowed), tf.reduce_max(allowed))
        return table[..., int(self.settings.preserve_sparsity) :]


def _custom_algorithm(
    weight: Weight, centroids: keras.Variable, settings: Settings
) -> _algorithm.ClusteringAlgorithm | None:
    listing = _kinds.listing(weight)
    algorithm = listing[0].get_clusterable_algorithm(listing[1]) if listing else None
    if algorithm is None:
        return None
    if settings.cluster_per_channel:
        raise ValueError(
            f"{weight.key} has its own ClusteringAlgorithm, which works with one codebook. "
            f"Pass overrides={{{weight.key!r}: {{'cluster_per_channel': False}}}}."
        )
    return algorithm(
        clusters_centroids=centroids,
        cluster_gradient_aggregation=settings.cluster_gradient_aggregation,
        data_format=getattr(weight.layer, "data_format", "channels_last"),
    )
