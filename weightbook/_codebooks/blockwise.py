"""Works through a weight a block at a time, so that no temporary is as large as the weight."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from weightbook._base import packing
from weightbook._codebooks.ops import NumPyOps

# The most values in a block. A temporary of 8 bytes a value then takes 1 MB: small beside a large
# weight, and enough work to hide the cost of the Python around it.
BLOCK_SIZE = 2**17


class Block(NamedTuple):
    """Consecutive values of an array: `array[region]`, which are also `array.ravel()[flat]`."""

    region: tuple[slice, ...]
    flat: slice


def slices(count: int, item_size: int = 1) -> Iterator[slice]:
    """Splits `count` items, of `item_size` values each, into blocks."""
    step = max(1, BLOCK_SIZE // item_size)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def blocks(shape: tuple[int, ...]) -> Iterator[Block]:
    """Splits an array into blocks. The last axis is split only if it is longer than a block."""
    if math.prod(shape) <= BLOCK_SIZE:
        yield Block((), slice(0, math.prod(shape)))
        return
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= BLOCK_SIZE)
    inner, start = math.prod(shape[axis + 1 :]), 0
    for outer in np.ndindex(shape[:axis]):
        for part in slices(shape[axis], inner):
            stop = start + (part.stop - part.start) * inner
            yield Block((*(slice(i, i + 1) for i in outer), part), slice(start, stop))
            start = stop


@dataclasses.dataclass(frozen=True)
class PackedIndices:
    """Stands in for a codebook's indices on their way from a file, and unpacks them in parts."""

    packed: np.ndarray
    bits: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def unpack(self, part: slice) -> np.ndarray:
        """A part of the flattened indices."""
        skipped = part.start % 8  # Only every eighth index is sure to start a byte.
        packed = self.packed[(part.start - skipped) * self.bits // 8 :]
        return packing.unpack(packed, self.bits, part.stop - part.start + skipped)[skipped:]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.unpack(slice(0, self.size)).reshape(self.shape), dtype)

    def max(self) -> int:
        return max(int(self.unpack(part).max()) for part in slices(self.size))


class BlockOps(NumPyOps):
    """NumPy, except that a result as large as the weight is a function from a block to values.

    `decode` then runs once, and so does its work on the small arrays.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape

    def gather(self, values: Any, positions: Any) -> Any:
        return lambda block: values.take(self._part(positions, block))

    def add(self, values: Any, terms: Any) -> Any:
        return lambda block: self._part(values, block) + self._part(terms, block)

    def multiply(self, values: Any, factors: Any) -> Any:
        return lambda block: self._part(values, block) * self._part(factors, block)

    def reshape(self, values: Any, shape: Sequence[int]) -> Any:
        """A block keeps the weight's shape. `_part` reads an array in the shape that it has."""
        return values

    def _part(self, values: Any, block: Block) -> np.ndarray:
        if callable(values):
            return values(block)
        if isinstance(values, PackedIndices):
            shape = np.broadcast_to(0, self._shape)[block.region].shape
            return values.unpack(block.flat).reshape(shape)
        if values.ndim > len(self._shape):
            return self._repeated(values, block)
        return np.broadcast_to(values, self._shape)[block.region]

    def _repeated(self, scales: np.ndarray, block: Block) -> np.ndarray:
        """The scale of each value in the block, for scales in the shape of `Spec.split_shapes`."""
        along = next(a for a, n in enumerate(self._shape) if n != scales.shape[a])
        region = [*block.region, *[slice(None)] * (len(self._shape) - len(block.region))]
        positions = np.arange(self._shape[along])[region[along]]
        region[along] = slice(None)
        repeats = self._shape[along] // scales.shape[along]
        return scales.squeeze(along + 1)[tuple(region)].take(positions // repeats, along)
