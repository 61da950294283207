"""Rounds any weight to int8, and keeps its zeros and its clusters.

The channels that share a codebook can get the same integers. A file of them then zips well, and
LiteRT Micro needs one table for them.

All the members of a cluster get the same rounding error. So the errors of a channel do not average
out as they do for a float weight. Where the inputs share a mean, as after a ReLU, their sum shifts
the channel's output. This picks the integers and scales at which both that sum and the errors
themselves are small.
"""

import numpy as np

from weightbook import _codebooks
from weightbook._codebooks import NUMPY, Codebook, blockwise
from weightbook.export._runtime.matrices import MIN_SCALE, Matrix

# The shares of the largest integer that are tried for the largest centroid.
_MULTIPLES = np.linspace(0.8, 1, 81)
# With more centroids than this, the errors average out by themselves.
_MAX_CLUSTERS = 256


def to_int8(matrix: Matrix, largest: int, spread: float) -> Matrix:
    """With a scale for each channel. A narrower grid of that kind keeps its integers.

    Channels share their integers if their largest values are within a factor of `spread`.
    """
    if matrix.is_by_channel:
        return Matrix.on_grid(matrix.key, matrix.integers, matrix.scales)
    book, (channels, columns) = matrix.content, matrix.shape
    if has_few_clusters(matrix, _MAX_CLUSTERS):
        assert isinstance(book, Codebook)
        integers, scales = _round_clusters(book, largest, spread)
    else:
        integers, scales = np.empty(matrix.shape, np.int8), np.empty(channels, np.float32)
        values = _codebooks.dense(book)
        for rows in blockwise.slices(channels, columns):
            scales[rows] = np.maximum(np.abs(values[rows]).max(1) / largest, MIN_SCALE)
            integers[rows] = np.rint(values[rows] / scales[rows, None])
    factors = scales if matrix.factors is None else scales * matrix.factors
    scaled = Matrix.on_grid(matrix.key, integers, np.ones(channels)).scaled(factors)
    assert scaled
    return scaled


def with_one_scale(matrix: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """The integers and their scale, for the ops that take no more than one."""
    if matrix.is_by_channel and np.ptp(matrix.scales) == 0:
        return matrix.integers, matrix.scales[0]
    values = matrix.values()
    scale = np.array([max(np.abs(values).max() / 127, MIN_SCALE)], np.float32)
    return np.rint(values / scale).astype(np.int8), scale


def has_few_clusters(matrix: Matrix, most: int) -> bool:
    """Whether each channel has at most so many values, from a free codebook."""
    spec = matrix.content.spec if isinstance(matrix.content, Codebook) else None
    return bool(spec and spec.clusters <= most and not (spec.is_grid or spec.column_factors))


def _round_clusters(book: Codebook, largest: int, spread: float) -> tuple[np.ndarray, np.ndarray]:
    """The integers, and the scale of each channel."""
    spec, channels = book.spec, np.arange(len(book.indices))
    counts = np.stack([np.bincount(row, minlength=spec.clusters) for row in book.indices])
    own = book.arrays.get("groups", channels if spec.axis else 0 * channels)
    centroids = np.atleast_2d(book.centroids).astype(float)[own]
    # A few outliers may have a centroid far from the rest, which most channels need no room for.
    tops = np.maximum((np.abs(centroids) * (counts > 0)).max(1), MIN_SCALE)
    steps = np.log(tops.max() / tops) // np.log(spread) if spread > 1 else channels
    _, firsts, kinds = np.unique(steps * len(channels) + own, True, True)
    members = np.zeros((len(firsts), spec.clusters))
    np.add.at(members, kinds, counts)
    tables = _search(centroids[firsts], members / np.bincount(kinds)[:, None], largest)[kinds]
    integers = np.empty(spec.shape, np.int8)
    for rows in blockwise.slices(*spec.shape):
        integers[rows] = np.take_along_axis(tables[rows].astype(np.int8), book.indices[rows], 1)
    return integers, _best_scales(spec.channel_table(book.arrays, NUMPY), tables, counts)


def _search(centroids: np.ndarray, counts: np.ndarray, largest: int) -> np.ndarray:
    """The integers for each row of centroids, which have `counts` members in a channel."""
    tops = np.maximum((np.abs(centroids) * (counts > 0)).max(1, keepdims=True), MIN_SCALE)
    best, least = np.zeros(centroids.shape), np.full(len(centroids), np.inf)
    for multiple in _MULTIPLES:
        integers = np.rint(centroids / tops * (largest * multiple)).clip(-largest, largest)
        errors = integers * _best_scales(centroids, integers, counts)[:, None] - centroids
        losses = _inner(errors, errors, counts)
        best[losses < least], least = integers[losses < least], np.minimum(losses, least)
    return best


def _best_scales(values: np.ndarray, integers: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each row, the scale of the integers that loses the least."""
    return _inner(integers, values, counts) / np.maximum(_inner(integers, integers, counts), 1e-9)


def _inner(a: np.ndarray, b: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For errors, this is the squared error of the output, if the inputs' mean is as large as
    their deviation."""
    return (counts * a * b).sum(1) + (counts * a).sum(1) * (counts * b).sum(1)
