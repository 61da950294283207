"""Builds the transforms for some settings, and finds the settings that keep a weight as it is."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from weightbook import _codebooks, _transforms
from weightbook._codebooks import Codebook
from weightbook._model import Weight
from weightbook._stacking import contents, suitability
from weightbook._stacking.settings import Settings, ZerosOnly, settings_for
from weightbook._stacking.transforms.custom import CustomClusteredWeight
from weightbook._stacking.transforms.grid import GridWeight
from weightbook._stacking.transforms.starting import FirstCodebooks, Start
from weightbook._stacking.transforms.weight import ClusteredWeight
from weightbook._transforms import Source

# More distinct values than this come from a narrow type such as bfloat16, and not from clustering.
_MAX_FOUND_CLUSTERS = 256


def stacks(
    sources: Mapping[str, Source],
    by_key: Mapping[str, Settings | ZerosOnly | None],
    start: Start,
) -> dict[str, Source]:
    """Each source, with the transforms on top that it lacks for its settings."""
    to_cluster = {
        key: settings
        for key, settings in by_key.items()
        if isinstance(settings, Settings) and contents.clustering_in(sources[key]) is None
    }
    first = FirstCodebooks([(sources[key], each) for key, each in to_cluster.items()], start)
    tops = dict(sources)
    for key in sources:
        if key in to_cluster:
            tops[key] = _clustered(sources[key], to_cluster[key], first, start)
        elif isinstance(by_key[key], ZerosOnly):
            tops[key] = _masked(sources[key])
    return tops


def found_settings(weight: Weight) -> Settings | ZerosOnly | None:
    """The settings that keep the weight's zeros and clusters, even if it has been stripped."""
    if clustered := contents.clustering_in(weight.transform):
        return clustered.settings
    has_zeros, book = _transforms.is_pruned(weight), contents.read_weight(weight)
    if not isinstance(book, Codebook) or not _is_clustering(weight, book):
        return ZerosOnly() if has_zeros else None
    spec = book.spec
    if has_zeros and spec.is_plain:  # Zero takes a cluster in each channel, also in one without.
        others = max(np.count_nonzero(np.unique(row)) for row in np.atleast_2d(book.centroids))
        spec = dataclasses.replace(spec, clusters=int(others) + 1)
    elif has_zeros and not spec.is_grid and book.centroids[:, 0].any():
        has_zeros = False  # They are channels with a scale of zero, which stays as it is.
    return settings_for(spec, preserve_sparsity=has_zeros)


def _is_clustering(weight: Weight, book: Codebook) -> bool:
    """Whether a codebook that was found in the values shows that the weight was clustered."""
    if not book.spec.is_plain:
        return suitability.can_hold(weight, book.spec)
    # An initializer may give one value besides zero.
    is_trained = len(set(book.centroids.ravel().tolist()) - {0}) > 1
    has_our_axis = book.axis in (None, weight.channel_axes)
    return is_trained and has_our_axis and book.spec.clusters <= _MAX_FOUND_CLUSTERS


def _clustered(source: Source, settings: Settings, first: FirstCodebooks, start: Start) -> Source:
    weight, spec = source.weight, settings.spec(source.weight)
    if not suitability.can_hold(weight, spec):
        raise ValueError(f"{weight.key} was saved with scales, which it cannot have now.")
    clustered: contents.Clustered
    if spec.is_grid:
        clustered = GridWeight(_masked(source) if settings.preserve_sparsity else source, settings)
    elif algorithm := suitability.custom_algorithm(weight):
        clustered = CustomClusteredWeight(source, settings, first, algorithm)
    else:
        clustered = ClusteredWeight(source, settings, first)
    if start is Start.FITTED and not spec.is_plain:  # These are the settings of a stripped weight.
        book = contents.read_weight(weight)
        assert isinstance(book, _codebooks.Codebook)
        clustered.assign(book)
    return clustered


def _masked(source: Source) -> Source:
    return source if source.has_mask else _transforms.Mask(source)
