"""Finds the first centroids and indices of a model's weights, for many small ones at a time."""

import collections
import dataclasses
import enum
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _transforms, kernels
from weightbook._base import flags, packing
from weightbook._stacking.settings import CentroidInitialization, Settings
from weightbook._stacking.transforms import initializers
from weightbook.kernels._layout import index_dtype

# The values that are fitted in one call. That is enough to keep a few cores busy.
_MAX_BATCH_SIZE = 2**21


class Start(enum.Enum):
    """How much work goes into the first centroids and indices."""

    FITTED = enum.auto()  # As the settings ask.
    QUICK = enum.auto()  # Usable, but cheap: a model made from a config is usually loaded next.
    BLANK = enum.auto()  # None at all, for a caller that is about to `assign` a codebook.


class _Entry(NamedTuple):
    source: _transforms.Source
    settings: Settings
    spec: _codebooks.Spec


def trained(settings: Settings) -> np.ndarray:
    """Which centroids train, along the last axis of their array. A kept zero does not."""
    lengths = settings.scheme.lengths
    return np.concatenate([np.arange(n) >= settings.preserve_sparsity for n in lengths])


class FirstCodebooks:
    """Gives each weight's first centroids and indices, once each.

    Weights whose codebooks have equally many members are fitted together, when one of them is
    first asked for. No values are read before that, since Keras may put off creating a variable.
    """

    def __init__(
        self, entries: Sequence[tuple[_transforms.Source, Settings]], start: Start
    ) -> None:
        self._start = start
        self._entries = {s.weight.key: _Entry(s, each, each.spec(s.weight)) for s, each in entries}
        self._found: dict[tuple[str, str], tf.Tensor] = {}
        self._waiting: dict[Hashable, dict[str, _Entry]] = collections.defaultdict(dict)
        for key, entry in self._entries.items():
            if not self._is_blank(entry):
                self._waiting[_kind(entry)][key] = entry

    def centroids(self, key: str) -> tf.Tensor:
        """Those that train, which leaves out the zero of `preserve_sparsity`."""
        _, settings, spec = entry = self._entries[key]
        if self._is_blank(entry):
            return tf.constant(initializers.even_steps(spec)[..., trained(settings)])
        return self._take(key, "centroids")

    def indices(self, key: str) -> tf.Tensor:
        if self._is_blank(entry := self._entries[key]):
            return tf.zeros(entry.spec.shape, index_dtype(entry.spec.clusters))
        return self._take(key, "indices")

    def _is_blank(self, entry: _Entry) -> bool:
        # Only `compress` can fit a codebook that is not plain, and it assigns the result.
        return self._start is Start.BLANK or not entry.spec.is_plain

    def _take(self, key: str, role: str) -> tf.Tensor:
        if (key, role) not in self._found:
            waiting = self._waiting[_kind(self._entries[key])]
            waiting.pop(key, None)
            batch = [self._entries[key]]
            size = batch[0].spec.size
            for other in list(waiting):
                if (size := size + waiting[other].spec.size) > _MAX_BATCH_SIZE:
                    break
                batch.append(waiting.pop(other))
            self._fit(batch)
        return self._found.pop((key, role))

    @flags.uncompiled()
    def _fit(self, batch: Sequence[_Entry]) -> None:
        """Fits the batch as one weight, which has a channel for each of their codebooks."""
        settings = batch[0].settings
        if self._start is Start.QUICK:
            linear = CentroidInitialization.LINEAR
            settings = dataclasses.replace(settings, cluster_centroids_init=linear)
        parts = [
            _codebooks.channels_first(np.asarray(s.final_values()), x.axis) for s, _, x in batch
        ]
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
        centroids = initializers.initial_centroids(rows, (0,), settings)
        indices = kernels.nearest_centroid(rows, centroids, axis=0).numpy()
        indices = indices.astype(packing.index_type(batch[0].spec.clusters), copy=False)
        if settings.preserve_sparsity:
            indices = (indices + 1) * (rows != 0)
        end = 0
        for source, _, spec in batch:
            own = slice(end, end := end + spec.channels)
            table = centroids[own].reshape(*spec.table_shape[:-1], -1)
            self._found[source.weight.key, "centroids"] = tf.constant(table)
            shaped = _codebooks.from_channels(indices[own], spec.shape, spec.axis)
            self._found[source.weight.key, "indices"] = tf.constant(shaped)


def _kind(entry: _Entry) -> Hashable:
    _, settings, spec = entry
    placement = settings.cluster_centroids_init, settings.preserve_sparsity
    return spec.size // spec.channels, spec.dtype, spec.clusters, placement
