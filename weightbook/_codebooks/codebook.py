"""`Codebook`, the public form of a clustered weight."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightbook._codebooks import blockwise
from weightbook._codebooks.ops import NUMPY
from weightbook._codebooks.packing import index_bits
from weightbook._codebooks.spec import Arrays, Spec, decode, indices_are_in_range


@dataclasses.dataclass(frozen=True, eq=False)
class Grouping:
    """How the channels of a weight share a few codebooks. `compress` makes these.

    Here three rows share one codebook, each at its own scale:

    >>> groups, scales = np.uint8([0, 0, 0]), np.float16([1, 2, 10])
    >>> grouping = wb.clustering.Grouping(groups, (1,), scales)
    >>> indices = np.uint8([[0, 1], [1, 1], [1, 0]])
    >>> wb.clustering.Codebook(np.float32([[-1, 3]]), indices, (0,), grouping).dense().tolist()
    [[-1.0, 3.0], [6.0, 6.0], [30.0, -10.0]]

    Attributes:
        groups: For each channel, the number of its codebook, as uint8.
        bits: For each codebook, the width of its indices. It has `2**bits` centroids, and the
            rest of its row in `Codebook.centroids` repeats the last of them.
        scales: For each channel, what its centroids are multiplied by, as float16.
        columns: None, or float32 `[2, values in a channel]`. Each position within a channel is
            then multiplied by its number in the first row, and gets that in the second added.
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
class Grid:
    """The scales of a weight whose centroids are integers. `compress` makes these.

    >>> small = wb.compress(model, bits=2, runtime="litert")
    >>> book = wb.clustering.codebooks(small)["hidden/kernel"]
    >>> book.centroids.tolist(), book.grid.scales.shape
    ([-2.0, -1.0, 0.0, 1.0], (1, 16))
    >>> np.array_equal(book.dense(), book.centroids[book.indices] * book.grid.scales)
    True

    Attributes:
        scales: What the integers are multiplied by, with as many axes as the weight. There is a
            float32 for each channel, or a float16 for each block.
        block_size: The values in a block, or 0. Blocks run along the last of the weight's axes
            that does not count channels.
        columns: As in `Grouping`.
        is_coded: True for a grid that is entropy-coded in the packed file, and False for one that
            a runtime's kernels take.
    """

    scales: np.ndarray
    block_size: int = 0
    columns: np.ndarray | None = None
    is_coded: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Codebook:
    """A weight's centroids, and for each of its values the index of a centroid.

    >>> book = wb.clustering.codebooks(wb.cluster_weights(model, 4))["hidden/kernel"]
    >>> book.centroids.shape, book.indices.shape, book.bits
    ((4,), (8, 16), 2)
    >>> len(np.unique(book.dense()))
    4
    >>> book.nbytes  # 4 floats, and 128 indices of 2 bits.
    48

    Attributes:
        centroids: Shape `[k]`, or `[channels, k]` with `axis`, or `[codebooks, k]` with
            `grouping`. Not always sorted or distinct.
        indices: In the shape of the weight: uint8 up to 256 centroids, else uint16.
        axis: The consecutive axes of the weight that count its channels, or None.
        grouping: How channels share codebooks, if `compress` made them do so.
        grid: The scales, if `compress` put the weight on a grid. `centroids` are then its
            integers, of shape `[k]`.
    """

    centroids: np.ndarray
    indices: np.ndarray
    axis: tuple[int, ...] | None = None
    grouping: Grouping | None = None
    grid: Grid | None = None

    @property
    def bits(self) -> int:
        """The bits that one index needs; in the widest group, where they differ."""
        return index_bits(self.centroids.shape[-1])

    @property
    def nbytes(self) -> int:
        """The size of the centroids, of any scales, and of the indices packed at their width.

        An entropy-coded grid takes less than this in a packed file.
        """
        return self.spec.nbytes

    def dense(self) -> np.ndarray:
        """The weight's values."""
        # The codebooks are decoded end to end, so a stray index would read a neighbour's centroid.
        # Packed indices come from a file, and were checked when it was read.
        is_unchecked = isinstance(self.indices, np.ndarray) and self.indices.size
        if is_unchecked and not indices_are_in_range(self.spec, self.arrays):
            raise IndexError("An index is beyond the centroids of its codebook.")
        values = np.empty(self.indices.shape, self.centroids.dtype)
        for block, decoded in decode_blocks(self):
            values[block.region] = decoded
        return values

    @property
    def spec(self) -> Spec:
        """How the weight is stored, without the contents of its arrays."""
        axis = None if self.axis is None else tuple(self.axis)
        spec = Spec(self.indices.shape, self.centroids.dtype.name, self.centroids.shape[-1], axis)
        if (grid := self.grid) is not None:
            spec = dataclasses.replace(spec, is_grid=True, column_factors=grid.columns is not None)
            return dataclasses.replace(spec, block_size=grid.block_size, is_coded=grid.is_coded)
        if (grouping := self.grouping) is None:
            return spec
        spec = dataclasses.replace(
            spec, group_bits=tuple(grouping.bits), column_factors=grouping.columns is not None
        )
        return spec.with_group_sizes({"groups": grouping.groups})

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays that `spec` lists, by role."""
        spec = self.spec
        found: dict[str, Any] = {"centroids": spec.from_table(self.centroids)}
        if (grouping := self.grouping) is not None:
            found |= {"groups": grouping.groups, "channel_scales": grouping.scales}
            found["columns"] = grouping.columns
        if (grid := self.grid) is not None:
            found |= {"grid_scales": grid.scales, "columns": grid.columns}
        found["indices"] = self.indices
        return {role: found[role] for role in spec.arrays()}

    @classmethod
    def from_arrays(cls, spec: Spec, arrays: Arrays) -> "Codebook":
        """Undoes `spec` and `arrays`. All but the indices are cast to the types in `spec`."""
        cast: dict[str, Any] = {
            role: np.asarray(arrays[role]).astype(array.dtype, copy=False)
            for role, array in spec.arrays().items()
            if role != "indices"
        }
        if spec.is_grid:
            grid = Grid(cast["grid_scales"], spec.block_size, cast.get("columns"), spec.is_coded)
            return cls(spec.integers, arrays["indices"], spec.axis, grid=grid)
        grouping = None
        if spec.group_bits:
            scales, columns = cast["channel_scales"], cast.get("columns")
            grouping = Grouping(cast["groups"], spec.group_bits, scales, columns)
        return cls(spec.to_table(cast["centroids"], NUMPY), arrays["indices"], spec.axis, grouping)


# What a weight holds: a codebook if it is clustered, and otherwise its values.
Content = Codebook | np.ndarray


def dense(content: Content) -> np.ndarray:
    return content.dense() if isinstance(content, Codebook) else content


def decode_blocks(codebook: Codebook) -> Iterator[tuple[blockwise.Block, np.ndarray]]:
    """Each block of a weight, in order, with its values."""
    spec = codebook.spec
    values_in = decode(spec, codebook.arrays, blockwise.BlockOps(spec.shape))
    return ((block, values_in(block)) for block in blockwise.blocks(spec.shape))


def unpacked(codebook: Codebook) -> Codebook:
    """With an array for its indices. One that was read from a file has `PackedIndices`."""
    return dataclasses.replace(codebook, indices=np.asarray(codebook.indices))
