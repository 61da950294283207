"""Finds the codebook of a constant that the LiteRT converter has rearranged or scaled."""

from collections.abc import Iterator, Sequence

import numpy as np

from weightbook.clustering import Codebook
from weightbook.export import _discover

# A few roundings of float32, which is what folding in a scale costs.
_TOLERANCE = 1e-6


def factor(
    values: np.ndarray, known: Sequence[Codebook]
) -> tuple[Codebook, np.ndarray | None] | None:
    """A codebook for `values`, and scales to multiply it by, if they are needed.

    Folding BatchNorm into a kernel gives each channel k values of its own. With the
    kernel's indices at hand, one codebook and a scale for each channel still describe it.
    """
    axes = [(axis,) for axis in range(values.ndim)] if values.ndim > 1 else []
    exact = _discover.find_codebook(values, axes)
    options: list[tuple[Codebook, np.ndarray | None]] = [(exact, None)] if exact else []
    for source in known:
        if source.indices.size == values.size and (not exact or source.nbytes < exact.nbytes):
            scaled = (_with_scales(values, book) for book in _arrangements(source, values.shape))
            if found := next(filter(None, scaled), None):
                options.append(found)
                break
    return min(options, key=nbytes, default=None)


def nbytes(factored: tuple[Codebook, np.ndarray | None]) -> int:
    codebook, scales = factored
    return codebook.nbytes + (0 if scales is None else scales.nbytes)


def _arrangements(source: Codebook, shape: tuple[int, ...]) -> Iterator[Codebook]:
    """`source` in this shape: as it is, and with each axis or its channels moved to the front."""
    centroids, axis = source.centroids.astype(np.float32), source.axis
    moves = [(a,) for a in range(source.indices.ndim)] + ([axis] if axis else [])
    for moved in dict.fromkeys(moves):
        indices = np.moveaxis(source.indices, moved, range(len(moved)))
        if axis is None:
            yield Codebook(centroids, indices.reshape(shape))
        elif moved == axis and shape[0] == len(centroids):
            yield Codebook(centroids, indices.reshape(shape), (0,))
        elif moved == (0,) and axis[-1] == indices.ndim - 1 and shape[-1] == len(centroids):
            yield Codebook(centroids, indices.reshape(shape), (len(shape) - 1,))


def _with_scales(
    values: np.ndarray, codebook: Codebook
) -> tuple[Codebook, np.ndarray | None] | None:
    dense = codebook.dense()
    if np.array_equal(dense, values):
        return codebook, None
    for axis in dict.fromkeys([0, values.ndim - 1]):
        ours, theirs = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (dense, values))
        largest = np.arange(len(ours)), np.abs(ours).argmax(1)
        scales = theirs[largest] / np.where(ours[largest] == 0, 1, ours[largest])
        if np.allclose(ours * scales[:, None], theirs, rtol=_TOLERANCE, atol=0):
            shape = [-1 if a == axis else 1 for a in range(values.ndim)]
            return codebook, scales.astype(np.float32).reshape(shape)
    return None
