"""A clustered weight, as NumPy arrays."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from weightbook._codebooks.packing import index_bits, packed_size


@dataclasses.dataclass(frozen=True, eq=False)
class Grouping:
    """How the channels of a weight share a few codebooks.

    Attributes:
        groups: The codebook of each channel, as uint8.
        bits: For each codebook, the width of its indices. Centroids past those repeat the last.
        scales: What each channel multiplies its centroids by, as float16.
        columns: None, or float32 `[2, values in a channel]`: what each position in a channel is
            then multiplied by, and what is added to it.
    """

    groups: np.ndarray
    bits: tuple[int, ...]
    scales: np.ndarray
    columns: np.ndarray | None = None

    def parts(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each width of index, narrowest first, and the channels that have it."""
        widths = np.take(self.bits, self.groups)
        return ((int(bits), np.flatnonzero(widths == bits)) for bits in np.unique(widths))

    def used(self) -> np.ndarray:
        """Which of the `[codebooks, k]` centroids are not padding."""
        return np.arange(2 ** max(self.bits)) < 2 ** np.array(self.bits)[:, None]


@dataclasses.dataclass(frozen=True, eq=False)
class Codebook:
    """A weight's centroids, and which of them each of its values is.

    Attributes:
        centroids: Shape `[k]`, or `[channels, k]` with `axis`, or `[codebooks, k]` with
            `grouping`. Not always sorted or distinct.
        indices: In the shape of the weight: uint8 up to 256 centroids, else uint16.
        axis: The consecutive axes of the weight that count its channels, or None.
        grouping: How channels share codebooks, if `compress` made them do so.
    """

    centroids: np.ndarray
    indices: np.ndarray
    axis: tuple[int, ...] | None = None
    grouping: Grouping | None = None

    @property
    def bits(self) -> int:
        """The bits that one index needs; in the widest group, where they differ."""
        return index_bits(self.centroids.shape[-1])

    @property
    def nbytes(self) -> int:
        """The size of the centroids, of any scales, and of the indices packed at their width."""
        if (grouping := self.grouping) is None:
            return self.centroids.nbytes + packed_size(self.indices.size, self.bits)
        length = self.indices.size // len(grouping.groups)
        return (
            int(grouping.used().sum()) * self.centroids.itemsize
            + sum(packed_size(len(members) * length, bits) for bits, members in grouping.parts())
            + packed_size(len(grouping.groups), index_bits(len(grouping.bits)))
            + sum(x.nbytes for x in (grouping.scales, grouping.columns) if x is not None)
        )

    def dense(self) -> np.ndarray:
        """The weight's values."""
        if self.axis is None:
            return self.centroids[self.indices]
        along, across = split_shape(self.indices.shape, self.axis)
        channels = np.arange(math.prod(along)).reshape(along)
        if (grouping := self.grouping) is None:
            return self.centroids[channels, self.indices]
        values = self.centroids[grouping.groups[channels], self.indices]
        values *= grouping.scales[channels]
        if grouping.columns is not None:
            values *= grouping.columns[0].reshape(across)
            values += grouping.columns[1].reshape(across)
        return values


def split_shape(shape: tuple[int, ...], axis: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The shapes that line up with a weight: of a value for each channel, and for each column."""
    along = [n if a in axis else 1 for a, n in enumerate(shape)]
    return along, [1 if a in axis else n for a, n in enumerate(shape)]


def padded_positions(bits: tuple[int, ...]) -> np.ndarray:
    """Where each of the `[codebooks, k]` centroids is, among those that are not padding."""
    sizes = 2 ** np.array(bits)[:, None]
    return np.cumsum(sizes, 0) - sizes + np.minimum(np.arange(sizes.max()), sizes - 1)
