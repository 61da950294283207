"""`Codebook`, the public view of a `Spec` and its arrays."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightbook._codebooks import blockwise
from weightbook._codebooks.ops import NUMPY
from weightbook._codebooks.spec import Arrays, Spec, decode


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

    def __init__(
        self,
        centroids: np.ndarray,
        indices: np.ndarray,
        axis: tuple[int, ...] | None = None,
        grouping: Grouping | None = None,
        grid: Grid | None = None,
    ) -> None:
        arrays: dict[str, Any] = {"indices": indices, "columns": None}
        kind: dict[str, Any] = {}
        if grid is not None:
            arrays |= {"grid_scales": grid.scales, "columns": grid.columns}
            kind = {"is_grid": True, "block_size": grid.block_size, "is_coded": grid.is_coded}
        elif grouping is not None:
            arrays |= {"groups": grouping.groups, "channel_scales": grouping.scales}
            arrays["columns"], kind = grouping.columns, {"group_bits": tuple(grouping.bits)}
        kind["column_factors"] = arrays["columns"] is not None
        axis = None if axis is None else tuple(axis)
        spec = Spec(indices.shape, centroids.dtype.name, centroids.shape[-1], axis, **kind)
        self._hold(spec, arrays | {"centroids": spec.from_table(centroids)})

    @classmethod
    def from_arrays(cls, spec: Spec, arrays: Arrays) -> "Codebook":
        """Undoes `spec` and `arrays`. All but the indices are cast to the types in `spec`."""
        cast = {
            role: np.asarray(arrays[role]).astype(array.dtype, copy=False)
            for role, array in spec.arrays().items()
            if role != "indices"
        }
        codebook = cls.__new__(cls)
        codebook._hold(spec, cast | {"indices": arrays["indices"]})  # noqa: SLF001
        return codebook

    def with_arrays(self, **arrays: np.ndarray) -> "Codebook":
        """A codebook of the same `spec`, with these arrays in place of its own, by role."""
        return self.from_arrays(self._spec, self._arrays | arrays)

    def _hold(self, spec: Spec, arrays: Arrays) -> None:
        self._spec = spec.with_group_sizes(arrays)
        self._arrays = {role: arrays[role] for role in spec.arrays()}

    def __repr__(self) -> str:
        return f"<Codebook of {self._spec.dtype}{self._spec.shape}: {self._spec.in_words()}>"

    @property
    def spec(self) -> Spec:
        """How the weight is stored, without the contents of its arrays."""
        return self._spec

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays that `spec` lists, by role."""
        return dict(self._arrays)

    @property
    def centroids(self) -> np.ndarray:
        spec = self._spec
        return spec.integers if spec.is_grid else spec.to_table(self._arrays["centroids"], NUMPY)

    @property
    def indices(self) -> np.ndarray:
        return self._arrays["indices"]

    @property
    def axis(self) -> tuple[int, ...] | None:
        return self._spec.axis

    @property
    def grouping(self) -> Grouping | None:
        bits, arrays = self._spec.group_bits, self._arrays
        if not bits:
            return None
        return Grouping(arrays["groups"], bits, arrays["channel_scales"], arrays.get("columns"))

    @property
    def grid(self) -> Grid | None:
        spec, arrays = self._spec, self._arrays
        if not spec.is_grid:
            return None
        return Grid(arrays["grid_scales"], spec.block_size, arrays.get("columns"), spec.is_coded)

    @property
    def bits(self) -> int:
        """The bits that one index needs; in the widest group, where they differ."""
        return self._spec.bits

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
        if is_unchecked and not self.spec.indices_are_in_range(self.arrays):
            raise IndexError("An index is beyond the centroids of its codebook.")
        values = np.empty(self._spec.shape, self._spec.dtype)
        for block, decoded in decode_blocks(self):
            values[block.region] = decoded
        return values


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
    return codebook.with_arrays(indices=np.asarray(codebook.indices))
