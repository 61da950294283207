"""Weighted k-means in one dimension, for many rows at once."""

import numpy as np

from weightbook._codebooks import kmeans

_STEPS = 30
_BINS = 8192


def weighted(values: np.ndarray, weights: np.ndarray, k: int, exact: bool = False) -> np.ndarray:
    """Sorted centroids `[rows, k]` for values and their positive weights, both `[rows, n]`.

    Lloyd's algorithm is quick, and near the optimum on long rows. `exact` finds the optimum.
    """
    if values.shape[1] > 4 * _BINS:
        rows = [_binned(*row) for row in zip(values, weights, strict=True)]
        return np.concatenate([weighted(*row, k, exact) for row in rows])
    order = np.argsort(values, axis=1)
    points, weights = np.take_along_axis(values, order, 1), np.take_along_axis(weights, order, 1)
    found = np.empty((len(points), k), np.float32)
    is_new = np.diff(points, prepend=-np.inf, axis=1) > 0
    many = is_new.sum(1) > k
    for r in np.flatnonzero(~many):
        found[r] = np.pad(points[r, is_new[r]], (0, k - is_new[r].sum()), "edge")
    if many.any():
        points, weights = points[many], weights[many]
        counts = 1 + weights * (1e8 / weights.sum(1, np.float64, keepdims=True))
        if exact:
            lengths = np.full(len(points), points.shape[1])
            found[many] = kmeans.optimal_centroids(points, lengths, k, counts)
        else:
            found[many] = _lloyd(points, counts, k)
    return found


def _binned(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and weight of each occupied bin, as one row. Bins widen towards the tails."""
    sample = values[:: len(values) // _BINS]
    centre = np.median(sample)
    width = np.abs(sample - centre).mean() or np.ptp(values) or 1
    low, high = np.arcsinh((np.array([values.min(), values.max()]) - centre) / width)
    mass, moment = np.zeros(_BINS), np.zeros(_BINS)
    for start in range(0, len(values), 2**20):
        x, w = values[start : start + 2**20], weights[start : start + 2**20].astype(np.float64)
        places = (np.arcsinh((x - centre) / width) - low) * (_BINS / (high - low or 1))
        bins = np.clip(places.astype(np.intp), 0, _BINS - 1)
        mass += np.bincount(bins, w, _BINS)
        moment += np.bincount(bins, w * x, _BINS)
    used = mass > 0
    return (moment[used] / mass[used])[None], mass[used][None]


def _lloyd(points: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    """Lloyd's algorithm on sorted rows, where a step costs k binary searches."""
    rows, n = points.shape
    points = points.astype(np.float64)
    low, span = points[:, :1], np.maximum(points[:, -1:] - points[:, :1], 1e-300)
    unit = (points - low) / span
    # Each row gets a stretch of the number line, so that one search serves them all.
    row = np.arange(rows)[:, None]
    line = (unit + 2 * row).ravel()
    mass, moment = (np.pad(np.cumsum(x, 1), [(0, 0), (1, 0)]) for x in (weights, weights * unit))

    # The best clusters span about equal amounts of density^(1/3).
    reach = max(1, min(n // (4 * k), 8))
    ahead, behind = np.minimum(np.arange(n) + reach, n - 1), np.maximum(np.arange(n) - reach, 0)
    density = (mass[:, ahead + 1] - mass[:, behind]) / (unit[:, ahead] - unit[:, behind] + 1e-12)
    gaps = np.diff(unit, prepend=0, axis=1) * np.cbrt(density)
    for _ in range(4):  # However wide, one gap is worth only one cut.
        np.minimum(gaps, gaps.sum(1, keepdims=True) / k, out=gaps)
    spread = np.cumsum(gaps, 1)
    spread = (spread / np.maximum(spread[:, -1:], 1e-300) + 2 * row).ravel()
    cuts = np.minimum(np.searchsorted(spread, np.arange(1, k) / k + 2 * row) - n * row, n)

    for _ in range(_STEPS):
        edges = np.column_stack([np.zeros(rows, np.intp), cuts, np.full(rows, n)])
        sizes, sums = (np.diff(np.take_along_axis(x, edges, 1)) for x in (mass, moment))
        first = np.minimum(edges[:, :-1], n - 1)
        last = np.maximum(edges[:, 1:] - 1, first)
        # Clipping makes a cluster of equal values exact, and puts an empty one in order.
        means = np.clip(sums / np.maximum(sizes, 1e-300), unit[row, first], unit[row, last])
        moved = np.searchsorted(line, (means[:, 1:] + means[:, :-1]) / 2 + 2 * row) - n * row
        if np.array_equal(moved, cuts):
            break
        cuts = moved
    return np.sort(means * span + low, axis=1)
