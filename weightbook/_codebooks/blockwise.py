"""Works through a weight a block at a time, so that no temporary is as large as the weight."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightbook._codebooks import packing
from weightbook._codebooks.codebook import Codebook

BLOCK_SIZE = 2**17


def layout(shape: tuple[int, ...], axis: tuple[int, ...] | None) -> tuple[int, int, int]:
    """The sizes before, of and after the channel axes."""
    first, end = (axis[0], axis[-1] + 1) if axis else (0, 0)
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


def slices(count: int, item_size: int = 1) -> Iterator[slice]:
    """Splits `count` items of `item_size` values each."""
    step = max(1, BLOCK_SIZE // item_size)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


@dataclasses.dataclass(frozen=True)
class PackedIndices:
    """Stands in for a codebook's indices on their way from a file, and unpacks them in parts."""

    packed: np.ndarray
    bits: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, part: slice) -> np.ndarray:
        """A part of the flattened indices."""
        skipped = part.start % 8  # Only every eighth index is sure to start a byte.
        packed = self.packed[(part.start - skipped) * self.bits // 8 :]
        return packing.unpack(packed, self.bits, part.stop - part.start + skipped)[skipped:]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[0 : self.size].reshape(self.shape), dtype)

    def max(self) -> int:
        return max(int(self[part].max()) for part in slices(self.size))


def unpacked(codebook: Codebook) -> Codebook:
    return dataclasses.replace(codebook, indices=np.asarray(codebook.indices))


def decode(codebook: Codebook, part: slice) -> np.ndarray:
    """`codebook.dense().ravel()[part]`."""
    is_packed = isinstance(codebook.indices, PackedIndices)
    indices = (codebook.indices if is_packed else codebook.indices.reshape(-1))[part]
    if codebook.axis is None:
        return codebook.centroids[indices]
    _, channels, inner = layout(codebook.indices.shape, codebook.axis)
    places = np.arange(part.start, part.stop)
    channel = places // inner % channels
    if (grouping := codebook.grouping) is None:
        return codebook.centroids[channel, indices]
    values = codebook.centroids[grouping.groups[channel], indices] * grouping.scales[channel]
    if grouping.columns is None:
        return values
    scales, offsets = grouping.columns[:, places // (channels * inner) * inner + places % inner]
    return values * scales + offsets


Content = Codebook | np.ndarray


def dense(content: Content) -> np.ndarray:
    return unpacked(content).dense() if isinstance(content, Codebook) else content
