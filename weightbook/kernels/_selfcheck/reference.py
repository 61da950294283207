"""Each job of `_triton.jobs`, in plain NumPy: the results that the kernels must give."""

from typing import Any

import numpy as np


def snap(values: np.ndarray, codebooks: np.ndarray, *grouping: Any, gather: bool) -> list[Any]:
    if grouping:
        groups, scales = grouping
        with np.errstate(all="ignore"):
            indices, centroids = snap(values / scales[:, None], codebooks[groups], gather=True)
            return [indices, centroids * scales[:, None]] if gather else [indices]
    points, centroids = _comparable(values), _comparable(codebooks)
    centroids[np.isnan(centroids)] = np.inf
    # Clip the values. Far outside the centroids, all the distances would round to one number.
    finite = np.isfinite(centroids)
    lowest = np.where(finite, centroids, np.inf).min(1, keepdims=True)
    highest = np.where(finite, centroids, -np.inf).max(1, keepdims=True)
    points = np.fmin(np.fmax(points, lowest), highest)

    indices, least = np.zeros(values.shape, int), np.full(values.shape, np.inf)
    for j in range(codebooks.shape[1]):
        with np.errstate(invalid="ignore"):
            distance = np.abs(points - centroids[:, j, None])
        indices[distance < least] = j
        least = np.fmin(least, distance)
    return [indices, *gather_centroids(indices, codebooks)] if gather else [indices]


def gather_centroids(indices: np.ndarray, codebooks: np.ndarray) -> list[np.ndarray]:
    return [codebooks[np.arange(len(codebooks))[:, None], indices]]


def centroid_gradient(gradient: np.ndarray, indices: np.ndarray, k: int) -> list[np.ndarray]:
    sums = np.zeros((indices.shape[1], k))
    np.add.at(sums, (np.arange(len(sums))[:, None], indices), gradient.astype(np.float64))
    return [sums]


def centroid_gradient_in_groups(
    gradient: np.ndarray,
    indices: np.ndarray,
    groups: np.ndarray,
    scales: np.ndarray,
    count: int,
    k: int,
) -> list[np.ndarray]:
    sums = np.zeros((count, k))
    np.add.at(sums, groups, centroid_gradient(gradient, indices, k)[0] * scales[:, None])
    return [sums]


def gather_rows(table: np.ndarray, ids: np.ndarray) -> list[np.ndarray]:
    rows, valid = np.zeros((len(ids), table.shape[1]), table.dtype), (ids >= 0) & (ids < len(table))
    rows[valid] = table[ids[valid]]
    return [rows]


def gather_packed_rows(
    packed: np.ndarray, codebooks: np.ndarray, ids: np.ndarray, width: int, axis: int | None
) -> list[np.ndarray]:
    k = codebooks.shape[1]
    bits = max(1, int(np.ceil(np.log2(k))))
    planes = np.unpackbits(packed, axis=1, count=width * bits, bitorder="little")
    indices = planes.reshape(len(packed), width, bits) @ 2 ** np.arange(bits)
    channel = 0 if axis is None else np.indices(indices.shape)[axis]
    dense = codebooks[channel, np.minimum(indices, k - 1)]
    dense[indices >= k] = 0
    return gather_rows(dense, ids)


def _comparable(values: np.ndarray) -> np.ndarray:
    """The values in float64, with zero for those that are subnormal in float32."""
    exact = values.astype(np.float64)
    return np.where(np.abs(exact) < 2.0**-126, 0.0, exact)
