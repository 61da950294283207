"""A kind of codebook, apart from the shape of any weight."""

import dataclasses

import numpy as np

from weightbook._base.packing import index_bits

GRID_BITS = 2, 4, 8
# Runtimes refuse a scale of zero. This is the smallest float16 above it.
MIN_GRID_SCALE = 2.0**-24


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The part of a `Spec` that can be chosen before a layer is built.

    Attributes:
        clusters: The number of centroids in a codebook; in the longest, if they differ.
        group_bits: If groups of channels share a codebook, the width of each group's indices.
            Its codebook has `2**bits` centroids, which each channel multiplies by its own scale.
        column_factors: Whether each column is then multiplied by a scale, and gets an offset.
        is_grid: Whether the centroids are the integers from `-(clusters // 2)` up, which are not
            stored. Each channel multiplies them by its own scale.
        block_size: If not 0, a grid has a scale for each run of this many values in a channel.
        is_coded: Whether a packed file entropy-codes the grid's integers. Its size there depends
            on their values, and is not `nbytes`.
    """

    clusters: int
    _: dataclasses.KW_ONLY
    group_bits: tuple[int, ...] = ()
    column_factors: bool = False
    is_grid: bool = False
    block_size: int = 0
    is_coded: bool = False

    @property
    def bits(self) -> int:
        """The width of the widest index."""
        return index_bits(self.clusters)

    @property
    def is_plain(self) -> bool:
        """Whether each value is simply one of the centroids, with no other array involved."""
        return not (self.is_grid or self.group_bits or self.column_factors)

    @property
    def lengths(self) -> np.ndarray:
        """The number of centroids in each group's codebook, or in the one codebook."""
        return 2 ** np.array(self.group_bits) if self.group_bits else np.array([self.clusters])

    @property
    def can_gain_zeros(self) -> bool:
        """Whether any value can become zero while the scales stay as they are."""
        return not (self.group_bits or self.column_factors)

    @property
    def zero_index(self) -> int:
        """The index of a grid's integer 0."""
        return self.clusters // 2

    @property
    def integer_range(self) -> tuple[int, int]:
        """The lowest and highest integer to round to. Some int8 kernels overflow on -128."""
        return max(-self.zero_index, -127), self.clusters - 1 - self.zero_index


# An entropy-coded grid. Its integers take a byte in memory, however few bits in the file.
CODED = Scheme(256, column_factors=True, is_grid=True, is_coded=True)


def grid_scheme(bits: int, block_size: int = 0) -> Scheme:
    """The grid that weights of this width are rounded to.

    At 4 bits with a scale for each channel it lacks -8, with which LiteRT's built-in kernel gives
    wrong results before version 2.4. Older files have that integer, and keep it.
    """
    lacks_lowest = bits == 4 and not block_size
    return Scheme(2**bits - lacks_lowest, is_grid=True, block_size=block_size)
