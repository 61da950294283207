"""Integer grids as a runtime's kernels take them: a matrix of integers, and their scales."""

import dataclasses
import functools

import numpy as np

from weightbook._codebooks.codebook import Codebook
from weightbook._codebooks.ops import NUMPY
from weightbook._codebooks.scheme import CODED
from weightbook._codebooks.spec import Arrays, Spec, layout, remove_column_factors

GRID_BITS = 2, 4, 8
# Runtimes refuse a scale of zero. This is the smallest float16 above it.
MIN_GRID_SCALE = 2.0**-24


def coded_spec(shape: tuple[int, ...], axis: tuple[int, ...] | None) -> Spec:
    return Spec.of(CODED, shape, "float32", axis)


def nearest_on_grid(spec: Spec, arrays: Arrays, values: np.ndarray) -> np.ndarray:
    """The indices that come nearest to `values`, with the scales in `arrays`."""
    shape, scales_shape = spec.split_shapes
    values = remove_column_factors(spec, arrays, values, NUMPY).reshape(shape)
    integers = np.rint(values / arrays["grid_scales"].astype(np.float32).reshape(scales_shape))
    integers = np.clip(np.nan_to_num(integers), *spec.integer_range)
    return (integers + spec.zero_index).astype(np.uint8).reshape(spec.shape)


def channels_first(array: np.ndarray, axis: tuple[int, ...] | None) -> np.ndarray:
    """A weight, or its indices or scales, as the matrix `[channels, columns]`."""
    rows = array.reshape(layout(array.shape, axis)).swapaxes(0, 1)
    return rows.reshape(len(rows), -1)


@dataclasses.dataclass(frozen=True)
class GridMatrix:
    """A weight on a grid, as the matrix `[channels, columns]`.

    Attributes:
        bits: The width of an integer.
        integers: int8 `[channels, columns]`.
        scales: float32 `[channels, blocks]`. Without blocks, a channel has one.
        block_size: The columns in a block, or 0.
        columns: None, or the scale and offset of each column, as in `Grid`.
    """

    bits: int
    integers: np.ndarray
    scales: np.ndarray
    block_size: int
    columns: np.ndarray | None

    @classmethod
    def of(cls, codebook: Codebook) -> "GridMatrix":
        assert codebook.grid is not None
        grid, zero = codebook.grid, np.uint8(codebook.spec.zero_index)
        integers = (channels_first(codebook.indices, codebook.axis) - zero).view(np.int8)
        scales = channels_first(grid.scales, codebook.axis).astype(np.float32)
        return cls(codebook.bits, integers, scales, grid.block_size, grid.columns)

    def packed(self, multiple: int, offset: int = 0) -> np.ndarray:
        """The bytes of `integers + offset`, with rows padded to a `multiple` of columns."""
        padded = np.pad(self.integers, [(0, 0), (0, -self.integers.shape[1] % multiple)])
        fields = (padded.view(np.uint8) + np.uint8(offset)) & np.uint8(2**self.bits - 1)
        shifts = np.arange(0, 8, self.bits, dtype=np.uint8)
        return functools.reduce(
            np.bitwise_or, (fields[:, i :: len(shifts)] << shift for i, shift in enumerate(shifts))
        )

    def values(self, rows: slice = slice(None)) -> np.ndarray:
        """Some rows of the matrix, as floats."""
        integers, scales = self.integers[rows], self.scales[rows]
        values = (integers.reshape(*scales.shape, -1) * scales[..., None]).reshape(integers.shape)
        return values if self.columns is None else values * self.columns[0] + self.columns[1]
