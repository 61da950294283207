"""Where the centroids of a weight start."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _kmeans
from weightbook._stacking.settings import CentroidInitialization, Settings

# k-means++ passes over its input several times for each centroid, so it gets only a sample.
_MAX_SEEDING_SIZE = 200_000
# DENSITY_BASED uses tfmot's numbers, so that a script moved from there starts from the same
# centroids: a grid of 30 points that reaches 0.01 beyond the values, and quantiles from 1% up.
_GRID_POINTS, _MARGIN, _FIRST_QUANTILE = 30, 0.01, 0.01


def even_steps(spec: _codebooks.Spec) -> np.ndarray:
    """Centroids that need no values, to stand in until a codebook is assigned."""
    shape = spec.arrays()["centroids"].shape
    # Any distinct numbers of about a weight's size would do.
    return np.broadcast_to(np.linspace(-0.1, 0.1, shape[-1]), shape).astype(spec.dtype)


def initial_centroids(
    values: np.ndarray, axis: tuple[int, ...] | None, settings: Settings
) -> np.ndarray:
    """The trainable centroids, `[k]` or `[channels, k]`, in the type of `values`.

    With `preserve_sparsity` there are k - 1 of them, none zero, fitted to the other values.
    """
    sparse = settings.preserve_sparsity
    k = settings.scheme.clusters - sparse
    rows = _codebooks.channels_first(values, axis)
    if rows.dtype != np.float64:
        rows = rows.astype(np.float32, copy=False)
    # Zeros that are to be kept become infinities, which sort to the end and are not counted.
    ordered = np.where(rows == 0, np.inf, rows) if sparse else rows.copy()
    ordered.sort(axis=1)
    ordered[np.isinf(ordered[:, 0]), 0] = 1  # Any centroid will do for a row of zeros.
    counted = np.isfinite(ordered)
    lengths = counted.sum(axis=1)
    distinct = 1 + (counted[:, 1:] & (ordered[:, 1:] != ordered[:, :-1])).sum(axis=1)

    centroids = np.empty((len(rows), k))
    # A row that has at most k distinct values keeps exactly those.
    for r in np.flatnonzero(distinct <= k):
        centroids[r] = np.pad(np.unique(ordered[r, : lengths[r]]), (0, k - distinct[r]), "edge")
    many = np.flatnonzero(distinct > k)
    if settings.cluster_centroids_init is not CentroidInitialization.OPTIMAL:
        place = _PLACEMENTS[settings.cluster_centroids_init]
        for r in many:
            centroids[r] = _each_sign(place, rows[r], k) if sparse else place(rows[r], k, _MARGIN)
    elif many.size:
        chosen = slice(None) if many.size == len(rows) else many  # A slice makes no copy.
        centroids[many] = _kmeans.optimal_centroids(ordered[chosen], lengths[many], k)

    centroids = centroids.astype(values.dtype)
    if sparse:  # A centroid of zero would add to the zeros, so it takes the smallest value.
        for r in np.flatnonzero((centroids == 0).any(axis=1)):
            centroids[r, centroids[r] == 0] = np.abs(ordered[r]).min()
    return centroids[0] if axis is None else centroids


# Takes the values, a number of centroids, and how far outside the values they may fall.
_Placement = Callable[[np.ndarray, int, float], np.ndarray]


def _each_sign(place: _Placement, row: np.ndarray, k: int) -> np.ndarray:
    """Shares the centroids between the negative and positive values, by their numbers."""
    negative, positive = row[row < 0], row[row > 0]
    share = round(k * negative.size / (negative.size + positive.size))
    share = min(max(share, int(negative.size > 0)), k - (positive.size > 0))
    parts = [(part, n) for part, n in [(negative, share), (positive, k - share)] if n]
    # The margin must not reach across zero.
    return np.concatenate(
        [place(part, n, min(_MARGIN, np.abs(part).min() / 2)) for part, n in parts]
    )


def _linear(row: np.ndarray, k: int, margin: float) -> np.ndarray:
    return np.linspace(row.min(), row.max(), k)


def _random(row: np.ndarray, k: int, margin: float) -> np.ndarray:
    return tf.random.uniform([k], row.min(), row.max(), row.dtype).numpy()


def _density_based(row: np.ndarray, k: int, margin: float) -> np.ndarray:
    grid = np.linspace(row.min() - margin, row.max() + margin, _GRID_POINTS)
    fraction_below = np.searchsorted(np.sort(row), grid, "right") / row.size
    quantiles = np.linspace(_FIRST_QUANTILE, 1, k)
    return grid.take(np.searchsorted(fraction_below, quantiles, "right"), mode="clip")


def _kmeans_plus_plus(row: np.ndarray, k: int, margin: float) -> np.ndarray:
    if row.size <= k:
        return np.resize(row, k)
    if row.size > _MAX_SEEDING_SIZE:
        row = np.sort(row)[np.linspace(0, row.size - 1, _MAX_SEEDING_SIZE).astype(int)]
    # With tfmot's seed, a moved script starts from the same centroids.
    seeds = tf.raw_ops.KmeansPlusPlusInitialization(
        points=row.astype(np.float32)[:, None], num_to_sample=k, seed=9, num_retries_per_sample=-1
    )
    return seeds.numpy()[:, 0]


_PLACEMENTS: dict[str, _Placement] = {
    CentroidInitialization.LINEAR: _linear,
    CentroidInitialization.RANDOM: _random,
    CentroidInitialization.DENSITY_BASED: _density_based,
    CentroidInitialization.KMEANS_PLUS_PLUS: _kmeans_plus_plus,
}
