"""Recognizes a weight's integer grid in a matrix that a converter has cut up or scaled."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from weightbook import _codebooks
from weightbook._codebooks import Codebook, GridMatrix

# The relative error of a few float32 roundings, which folding in a factor causes.
_TOLERANCE = 1e-5
# Many weights have the same shape. So many rows are enough to tell them apart.
_PROBED_ROWS = 8
# A recurrent layer cuts its kernel into at most this many gates.
_MAX_PARTS = 4
# A channel that training has switched off can have a smaller scale, which kernels would refuse.
_MIN_SCALE = 1e-30


@dataclasses.dataclass(frozen=True)
class Match:
    """A matrix is `grid.values()`, with each row multiplied by its number in `rows`, if any."""

    key: str
    grid: GridMatrix
    rows: np.ndarray | None = None

    @property
    def is_by_channel(self) -> bool:
        """Whether integers and a scale for each row are all that it takes."""
        return self.rows is None and self.grid.columns is None and not self.grid.block_size

    def with_bias(self, bias: np.ndarray, step: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The integers, their scales and the bias's int32s, for inputs whose scale is `step`."""
        # A channel of zeros may have so small a scale that its bias would overflow.
        own = self.grid.scales[:, 0]
        scales = np.maximum(own, np.abs(bias) / step / 2**30).astype(np.float32)
        integers = np.rint(self.grid.integers * (own / scales)[:, None]).astype(np.int8)
        return integers, scales, np.rint(bias / scales / step).astype(np.int32)


class Finder:
    """Finds matrices among the grids of one model."""

    def __init__(self, codebooks: Mapping[str, Codebook]) -> None:
        # An entropy-coded grid has a scale for each column too, which the kernels do not take.
        books = {key: b for key, b in codebooks.items() if b.grid and not b.grid.is_coded}
        self.grids = {key: GridMatrix.of(book) for key, book in books.items()}

    def find(self, values: np.ndarray) -> Match | None:
        """`values` are `[channels, columns]`.

        A converter folds the BatchNorm after a product into its rows, and a scaling before it into
        its columns. It also cuts gates out of a kernel, and the first positions out of a table.
        """
        candidates = [
            (key, part) for key, grid in self.grids.items() for part in _parts(grid, values.shape)
        ]
        probe = slice(_PROBED_ROWS)
        slices = [probe, *_codebooks.block_slices(*values.shape)]
        for key, grid in candidates:
            if all(np.array_equal(grid.values(rows), values[rows]) for rows in slices):
                return Match(key, grid)
        if min(values.shape) == 1:  # Factors for each row and column would fit anything.
            return None
        for key, grid in candidates:
            may_fit = _factors(grid.values(probe), values[probe])
            if may_fit and (factors := _factors(grid.values(), values)):
                return _with_factors(key, grid, *factors)
        return None


def _parts(grid: GridMatrix, shape: tuple[int, ...]) -> Iterator[GridMatrix]:
    """The parts of a grid that have this shape, and that a converter may have cut out."""
    (channels, columns), (rows, width) = grid.integers.shape, shape
    is_narrower = width < columns and rows == channels and not grid.block_size
    if rows > channels or not (width == columns or is_narrower):
        return
    starts = range(0, channels - rows + 1, rows) if rows * _MAX_PARTS >= channels else [0]
    for start in dict.fromkeys([*starts, channels - rows]):
        yield dataclasses.replace(
            grid,
            integers=grid.integers[start : start + rows, :width],
            scales=grid.scales[start : start + rows],
            columns=None if grid.columns is None else grid.columns[:, :width],
        )


def _factors(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """A factor for each row and for each column that together turn `ours` into `theirs`."""

    def fit(source: np.ndarray, axis: int) -> np.ndarray:
        products = (source * theirs).sum(axis, dtype=float)
        return products / np.maximum(np.square(source).sum(axis, dtype=float), 1e-300)

    def fits(rows: np.ndarray, columns: np.ndarray) -> bool:
        return np.allclose(ours * rows[:, None] * columns, theirs, _TOLERANCE, 0)

    rows, columns = fit(ours, 1), np.ones(ours.shape[1])
    if fits(rows, columns):
        return rows, columns
    # One row settles the columns where it is not zero. Those settle more rows, and so on.
    rows = np.arange(len(ours)) == np.count_nonzero(theirs, 1).argmax()
    for _ in range(3):
        columns = fit(ours * rows[:, None], 0)
        rows = fit(ours * columns, 1)
    return (rows, columns) if fits(rows, columns) else None


def _with_factors(key: str, grid: GridMatrix, rows: np.ndarray, columns: np.ndarray) -> Match:
    if (columns != 1).any():
        unchanged = np.array([[1.0], [0.0]])
        factors = columns * (unchanged if grid.columns is None else grid.columns)
        grid = dataclasses.replace(grid, columns=factors.astype(np.float32))
    # The scales of blocks are too coarse to take a factor. A negative one goes into the integers,
    # since kernels want scales above zero, but the lowest integer has no opposite.
    has_offsets = grid.columns is not None and grid.columns[1].any()
    has_lowest = (grid.integers[rows < 0] == -(2 ** (grid.bits - 1))).any()
    if grid.block_size or has_offsets or has_lowest:
        return Match(key, grid, rows.astype(np.float32))
    scales = np.maximum(grid.scales * np.abs(rows)[:, None], _MIN_SCALE).astype(np.float32)
    integers = grid.integers * np.sign(rows).astype(np.int8)[:, None]
    return Match(key, dataclasses.replace(grid, integers=integers, scales=scales))
