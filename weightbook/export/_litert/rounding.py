"""Rounds a clustered weight to int8 so that the errors within a channel cancel.

All the members of a cluster get the same rounding error. So the errors of a channel do not average
out as they do for a float weight. Where the inputs share a mean, as after a ReLU, their sum shifts
the channel's output. This picks the scale for each channel at which both that sum and the errors
themselves are small.
"""

import numpy as np

from weightbook import _codebooks, _model
from weightbook._codebooks import Codebook
from weightbook._model import Weight

# The scales that are tried, as multiples of the one that gives the largest centroid 127.
_MULTIPLES = np.linspace(0.96, 1.04, 81)
# With more centroids than this, the errors average out by themselves.
_MAX_CLUSTERS = 256


def on_int8_grid(weight: Weight, content: _codebooks.Content) -> _codebooks.Content:
    """The weight on an 8-bit grid. Each channel reaches ±127, so the converter keeps its scale."""
    axis = _model.channel_axes(weight)
    if not isinstance(content, Codebook) or axis is None or weight.variable.dtype != "float32":
        return content
    spec = _codebooks.Spec(content.indices.shape, "float32", 256, axis, is_grid=True)
    values = _codebooks.channels_first(content.dense(), axis)
    integers, scales = np.empty(values.shape, np.int8), np.empty(len(values), np.float32)
    for rows in _codebooks.block_slices(*values.shape):
        integers[rows], scales[rows] = _round_rows(values[rows], _model.is_looked_up(weight))
    outer, channels, inner = _codebooks.layout(spec.shape, axis)
    indices = (integers.view(np.uint8) + np.uint8(128)).reshape(channels, outer, inner)
    arrays = {
        "indices": indices.swapaxes(0, 1).reshape(spec.shape),
        "grid_scales": scales.reshape(spec.scales_shape),
    }
    return Codebook.from_arrays(spec, arrays)


def search(centroids: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The integers and the scale for each row of centroids, which have `counts` members."""
    sizes = np.abs(centroids) * (counts > 0)
    largest = np.maximum(sizes.max(1, keepdims=True), _codebooks.MIN_GRID_SCALE)
    best, least = np.zeros(centroids.shape), np.full(len(centroids), np.inf)
    for multiple in _MULTIPLES:
        integers = np.rint(centroids / largest * (127 * multiple)).clip(-127, 127)
        integers = np.where(sizes == largest, np.sign(centroids) * 127, integers)
        errors = integers * best_scales(centroids, integers, counts)[:, None] - centroids
        losses = _inner(errors, errors, counts)
        best[losses < least], least = integers[losses < least], np.minimum(losses, least)
    return best, best_scales(centroids, best, counts)


def best_scales(values: np.ndarray, integers: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each row, the scale of the integers that loses the least."""
    scales = _inner(integers, values, counts) / np.maximum(_inner(integers, integers, counts), 1)
    return np.maximum(scales, _codebooks.MIN_GRID_SCALE / 127)


def _inner(a: np.ndarray, b: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For errors, this is the squared error of the output, if the inputs' mean is as large as
    their deviation."""
    return (counts * a * b).sum(1) + (counts * a).sum(1) * (counts * b).sum(1)


def _round_rows(values: np.ndarray, is_looked_up: bool) -> tuple[np.ndarray, np.ndarray]:
    # The rows of an embedding are not summed over, so their errors need not cancel.
    book = None if is_looked_up else _codebooks.exact_codebook(values, (0,), _MAX_CLUSTERS)
    if book is None:
        scales = np.maximum(np.abs(values).max(1), _codebooks.MIN_GRID_SCALE) / 127
        return np.rint(values / scales[:, None]), scales
    rows, k = book.centroids.shape
    places = book.indices + k * np.arange(rows)[:, None]
    counts = np.bincount(places.ravel(), minlength=rows * k).reshape(rows, k)
    integers, scales = search(book.centroids.astype(float), counts)
    return integers.take(places), scales
