"""Weighted k-means in one dimension, for many rows at once.

`compress` calls it dozens of times for each weight, so by default it only approaches the optimum.
"""

import numpy as np

from weightbook._kmeans import optimal

# Lloyd's algorithm starts near the optimum here, so it needs few steps.
_MAX_STEPS = 12
# A long row is replaced by a histogram, to avoid sorting it. This is 32 bins for each of the most
# centroids that `compress` asks for.
_BINS = 8192
# The histogram takes this many values at a time, which bounds its temporary arrays.
_CHUNK_SIZE = 2**20
# The exact method takes weights as counts of at least 1. They are scaled to about this total,
# beside which the 1 is negligible.
_TOTAL_COUNT = 1e8
# Keeps a divisor above zero.
_TINY = 1e-300


def weighted_centroids(
    values: np.ndarray, weights: np.ndarray, k: int, exact: bool = False
) -> np.ndarray:
    """Sorted centroids `[rows, k]` for values and their positive weights, both `[rows, n]`.

    Lloyd's algorithm is quick, and near the optimum on long rows. `exact` finds the optimum.
    """
    if values.shape[1] > 4 * _BINS:
        rows = [_histogram(*row) for row in zip(values, weights, strict=True)]
        return np.concatenate([weighted_centroids(*row, k, exact) for row in rows])
    order = np.argsort(values, axis=1)
    points, weights = np.take_along_axis(values, order, 1), np.take_along_axis(weights, order, 1)
    found = np.empty((len(points), k), np.float32)
    is_new = np.diff(points, prepend=-np.inf, axis=1) > 0
    # A row with at most k distinct values keeps them, and repeats the last.
    many = is_new.sum(1) > k
    for r in np.flatnonzero(~many):
        found[r] = np.pad(points[r, is_new[r]], (0, k - is_new[r].sum()), "edge")
    if many.any():
        points, weights = points[many], weights[many]
        counts = 1 + weights * (_TOTAL_COUNT / weights.sum(1, np.float64, keepdims=True))
        if exact:
            lengths = np.full(len(points), points.shape[1])
            found[many] = optimal.optimal_centroids(points, lengths, k, counts)
        else:
            found[many] = _lloyd(points, counts, k)
    return found


def _histogram(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and weight of each occupied bin, as one row. Bins widen towards the tails.

    Bins of equal width would leave few for the bulk of the values when there is one far outlier.
    """
    sample = values[:: len(values) // _BINS]
    centre = np.median(sample)
    width = np.abs(sample - centre).mean() or np.ptp(values) or 1
    low, high = np.arcsinh((np.array([values.min(), values.max()]) - centre) / width)
    mass, moment = np.zeros(_BINS), np.zeros(_BINS)
    for start in range(0, len(values), _CHUNK_SIZE):
        x, w = (
            values[start : start + _CHUNK_SIZE],
            weights[start : start + _CHUNK_SIZE].astype(np.float64),
        )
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
    low, span = points[:, :1], np.maximum(points[:, -1:] - points[:, :1], _TINY)
    unit = (points - low) / span
    # Row r is moved to the interval from 2r to 2r + 1, so that one search serves all the rows.
    row = np.arange(rows)[:, None]
    line = (unit + 2 * row).ravel()
    # With running sums, the weight and the mean of any cluster take a subtraction.
    mass, moment = (np.pad(np.cumsum(x, 1), [(0, 0), (1, 0)]) for x in (weights, weights * unit))

    cuts = _first_cuts(unit, mass, k)
    for _ in range(_MAX_STEPS):
        edges = np.column_stack([np.zeros(rows, np.intp), cuts, np.full(rows, n)])
        sizes, sums = (np.diff(np.take_along_axis(x, edges, 1)) for x in (mass, moment))
        first = np.minimum(edges[:, :-1], n - 1)
        last = np.maximum(edges[:, 1:] - 1, first)
        # Clipping makes a cluster of equal values exact, and puts an empty one in order.
        means = np.clip(sums / np.maximum(sizes, _TINY), unit[row, first], unit[row, last])
        moved = np.searchsorted(line, (means[:, 1:] + means[:, :-1]) / 2 + 2 * row) - n * row
        if np.array_equal(moved, cuts):
            break
        cuts = moved
    return np.sort(means * span + low, axis=1)


def _first_cuts(unit: np.ndarray, mass: np.ndarray, k: int) -> np.ndarray:
    """Where the clusters start, for sorted rows from 0 to 1 and their running weight.

    For large k, the best clusters each span an equal amount of the density's cube root.
    """
    rows, n = unit.shape
    row = np.arange(rows)[:, None]
    # The density is measured over a few neighbours, and never over more than half a cluster.
    reach = max(1, min(n // (4 * k), 8))
    ahead, behind = np.minimum(np.arange(n) + reach, n - 1), np.maximum(np.arange(n) - reach, 0)
    density = (mass[:, ahead + 1] - mass[:, behind]) / (unit[:, ahead] - unit[:, behind] + 1e-12)
    gaps = np.diff(unit, prepend=0, axis=1) * np.cbrt(density)
    # However wide a gap is, it can use only one cut. Capping lowers the total, so it is repeated.
    for _ in range(4):
        np.minimum(gaps, gaps.sum(1, keepdims=True) / k, out=gaps)
    spread = np.cumsum(gaps, 1)
    spread = (spread / np.maximum(spread[:, -1:], _TINY) + 2 * row).ravel()
    return np.minimum(np.searchsorted(spread, np.arange(1, k) / k + 2 * row) - n * row, n)
