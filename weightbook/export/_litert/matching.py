"""Finds the codebook of a constant that the LiteRT converter has rearranged or scaled."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from weightbook import _codebooks
from weightbook._codebooks import Codebook

# The relative error of a few float32 roundings, which is what folding in a scale causes.
_TOLERANCE = 1e-6


@dataclasses.dataclass(frozen=True)
class Match:
    """How to get a constant from a codebook.

    Decode it. With `order`, transpose and reshape it. With `scales`, multiply it by those.
    """

    codebook: Codebook
    scales: np.ndarray | None = None
    order: tuple[int, ...] | None = None

    @property
    def nbytes(self) -> int:
        return self.codebook.nbytes + (0 if self.scales is None else self.scales.nbytes)


def match(values: np.ndarray, known: Sequence[Codebook]) -> Match | None:
    """The smallest way to store `values`, given the `known` codebooks of the Keras model.

    The converter folds BatchNorm into a kernel, which gives each channel k values of its own. The
    kernel's original codebook, and a scale for each channel, still describe it.
    """
    axes = [(axis,) for axis in range(values.ndim)] if values.ndim > 1 else []
    exact = _codebooks.find_codebook(values, axes)
    options = [Match(exact)] if exact else []
    for source in known:
        if source.indices.size == values.size and (not exact or source.nbytes < exact.nbytes):
            scaled = (_with_scales(values, *way) for way in _arrangements(source, values.shape))
            if found := next(filter(None, scaled), None):
                options.append(found)
                break
    return min(options, key=lambda option: option.nbytes, default=None)


def _arrangements(
    source: Codebook, shape: tuple[int, ...]
) -> Iterator[tuple[Codebook, tuple[int, ...] | None]]:
    """Each way in which the converter may have laid out `source`: a codebook, and its `order`.

    It leaves a weight as it is, or moves one axis or the channels to the front. The indices of a
    plain codebook are moved here, which spares the file a TRANSPOSE operator.
    """
    centroids, axis = source.centroids.astype(np.float32), source.axis
    moves = [(a,) for a in range(source.indices.ndim)] + ([axis] if axis else [])
    for moved in dict.fromkeys(moves):
        indices = np.moveaxis(source.indices, moved, range(len(moved)))
        if not source.spec.is_plain:
            yield source, (*moved, *(a for a in range(indices.ndim) if a not in moved))
        elif axis is None:
            yield Codebook(centroids, indices.reshape(shape)), None
        elif moved == axis and shape[0] == len(centroids):
            yield Codebook(centroids, indices.reshape(shape), (0,)), None
        elif moved == (0,) and axis[-1] == indices.ndim - 1 and shape[-1] == len(centroids):
            yield Codebook(centroids, indices.reshape(shape), (len(shape) - 1,)), None


def _with_scales(
    values: np.ndarray, codebook: Codebook, order: tuple[int, ...] | None
) -> Match | None:
    """A match if the codebook gives `values`, perhaps with scales along the first or last axis."""
    dense = codebook.dense()
    if order is not None:
        dense = dense.transpose(order).reshape(values.shape)
    if np.array_equal(dense, values):
        return Match(codebook, None, order)
    for axis in dict.fromkeys([0, values.ndim - 1]):
        ours, theirs = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (dense, values))
        largest = np.arange(len(ours)), np.abs(ours).argmax(1)
        scales = theirs[largest] / np.where(ours[largest] == 0, 1, ours[largest])
        if np.allclose(ours * scales[:, None], theirs, rtol=_TOLERANCE, atol=0):
            shape = [-1 if a == axis else 1 for a in range(values.ndim)]
            return Match(codebook, scales.astype(np.float32).reshape(shape), order)
    return None
