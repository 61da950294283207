"""A weight as a kernel reads it: a matrix `[channels, columns]`, which keeps its codebook."""

import dataclasses
import hashlib
import math
from collections.abc import Callable

import numpy as np

from weightbook import _codebooks
from weightbook._codebooks import Codebook, Content, Spec

# A channel that training has switched off can have a smaller scale, which kernels would refuse.
MIN_SCALE = 1e-20
# ONNX Runtime's fastest kernels take signed weights, but some processors then add pairs of products
# in 16 bits. Integers beyond this could overflow there.
MAX_SIGNED = 64
# Fewer rows are not worth a product of their own.
_MIN_PART_ROWS = 512


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """One weight, or a part of one. A codebook's channels are its rows.

    Attributes:
        key: The weight's key. It is None for a constant that was computed from weights.
        factors: What each row is then multiplied by, if anything. A grid has them in its scales.
    """

    key: str | None
    content: Content
    factors: np.ndarray | None = None

    @classmethod
    def on_grid(
        cls, key: str | None, integers: np.ndarray, scales: np.ndarray, bits: int = 8
    ) -> "Matrix":
        """`scales` are one for each row, or `[channels, blocks]`."""
        scales = scales.reshape(len(integers), -1)
        block_size = integers.shape[1] // scales.shape[1] if scales.dtype == np.float16 else 0
        spec = Spec(integers.shape, "float32", 2**bits, (0,), is_grid=True, block_size=block_size)
        indices = integers.astype(np.int8, copy=False).view(np.uint8) + np.uint8(2 ** (bits - 1))
        return cls(key, Codebook.from_arrays(spec, {"indices": indices, "grid_scales": scales}))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.content.spec.shape if isinstance(self.content, Codebook) else self.content.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def grid(self) -> Spec | None:
        """Its Spec, if it is on a grid that kernels take. Those that are entropy-coded are not."""
        spec = self.content.spec if isinstance(self.content, Codebook) else None
        return spec if spec and spec.is_grid and not spec.is_coded else None

    @property
    def bits(self) -> int:
        """The width of a stored value or index."""
        return self.content.bits if isinstance(self.content, Codebook) else 32

    @property
    def block_size(self) -> int:
        """How many values of a row share a scale. It is 0 unless it is on a grid with blocks."""
        return self.grid.block_size if self.grid else 0

    @property
    def is_by_channel(self) -> bool:
        """Whether integers and a scale for each row are all that it takes."""
        return bool(self.grid and not (self.grid.block_size or self.grid.column_factors))

    @property
    def integers(self) -> np.ndarray:
        """Those of a grid, as int8."""
        assert isinstance(self.content, Codebook)
        return (self.content.indices - np.uint8(self.content.spec.zero_index)).view(np.int8)

    @property
    def can_be_signed(self) -> bool:
        """Whether a grid's integers stay within `MAX_SIGNED`."""
        return bool(np.abs(self.integers, dtype=np.int16).max() <= MAX_SIGNED)

    @property
    def scales(self) -> np.ndarray:
        """Those of a grid, as `[channels, blocks]`. Without blocks, a channel has one."""
        assert isinstance(self.content, Codebook)
        return self.content.arrays["grid_scales"]

    def values(self) -> np.ndarray:
        values = _codebooks.dense(self.content)
        return values if self.factors is None else values * self.factors[:, None]

    def digest(self) -> bytes:
        """It is the same for matrices that hold the same, as two uses of a weight may."""
        content, factors = self.content, [] if self.factors is None else [self.factors]
        arrays = content.arrays.values() if isinstance(content, Codebook) else [content]
        return b"".join(map(digest_of, [np.array(self.shape), *arrays, *factors]))

    def scaled(self, factors: np.ndarray) -> "Matrix | None":
        """With each row multiplied by its factor, unless that would take it off its grid."""
        if not self.grid:
            return dataclasses.replace(self, factors=factors)
        # Kernels want scales above zero, so a sign goes into the integers. But the lowest integer
        # may have no opposite, and the scales of blocks are too coarse to take a factor.
        integers, signs = self.integers, np.sign(factors).astype(np.int8)[:, None]
        if not self.is_by_channel or (integers[factors < 0] == -(2 ** (self.bits - 1))).any():
            return None
        scales = np.maximum(self.scales[:, 0] * np.abs(factors), MIN_SCALE)
        return Matrix.on_grid(self.key, integers * signs, scales, self.bits)

    def without_column_factors(self) -> tuple["Matrix", np.ndarray | None]:
        """A grid alone, and the scale and the offset of each of its columns."""
        if not (self.grid and self.grid.column_factors):
            return self, None
        assert isinstance(self.content, Codebook)
        spec, arrays = dataclasses.replace(self.grid, column_factors=False), self.content.arrays
        return Matrix(self.key, Codebook.from_arrays(spec, arrays)), arrays["columns"]

    def parts(self) -> list["Matrix"]:
        """Itself or, for an 8-bit grid whose last rows need only 4 bits, the others and those."""
        if not (self.is_by_channel and self.bits == 8):
            return [self]
        integers = self.integers
        is_wide = (integers.max(1) > 7) | (integers.min(1) < -7)
        count = len(integers) - int(is_wide[::-1].argmax())
        if len(integers) - count < _MIN_PART_ROWS or not integers[count:].any():
            return [self]
        parts = (slice(count), 8), (slice(count, None), 4)
        return [Matrix.on_grid(self.key, integers[own], self.scales[own], n) for own, n in parts]

    def padded(self, multiple: int) -> "Matrix":
        """A grid with zeros at the end of each row, up to a multiple of so many columns."""
        if not self.grid or not (spare := -self.shape[1] % multiple):
            return self
        integers = np.pad(self.integers, [(0, 0), (0, spare)])
        return Matrix.on_grid(self.key, integers, self.scales, self.bits)

    def with_bias(self, bias: np.ndarray, step: float, limit: float = 2**30) -> "Matrix":
        """The grid with scales at which its bias fits into integers, for inputs of this step."""
        # A channel that has nearly died may have so small a scale that its bias would overflow.
        own = self.scales[:, 0]
        scales = np.maximum(own, np.abs(bias) / step / limit).astype(np.float32)
        if np.array_equal(scales, own):
            return self
        integers = np.rint(self.integers * (own / scales)[:, None])
        return Matrix.on_grid(self.key, integers, scales, self.bits)


def digest_of(array: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).data).digest()


def packed(integers: np.ndarray, bits: int, offset: int = 0) -> np.ndarray:
    """The bytes of `integers + offset`, end to end, with the first in the lowest bits."""
    flat, count = integers.reshape(-1).view(np.uint8), 8 // bits
    data = np.zeros(-(-flat.size // count), np.uint8)
    for i in range(count):
        fields = (flat[i::count] + np.uint8(offset)) & np.uint8(2**bits - 1)
        data[: len(fields)] |= fields << np.uint8(i * bits)
    return data


def rearranged(content: Content, arrange: Callable[[np.ndarray], np.ndarray]) -> Content | None:
    """What `arrange` makes of a weight: a matrix. It is None if no codebook can describe that."""
    if not isinstance(content, Codebook):
        return arrange(content)
    old, arrays = content.spec, content.arrays

    def numbers(shape: tuple[int, ...], axis: int) -> np.ndarray | None:
        """Which channel or column each position on the axis has, if it has only one."""
        numbered = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        found = np.moveaxis(arrange(np.broadcast_to(numbered, old.shape)), axis, 0)
        return found[:, 0] if not found.strides[1] or (found == found[:, :1]).all() else None

    if old.axis is None:
        return Codebook(content.centroids, arrange(content.indices))
    is_transposed = (rows := numbers(old.channel_shape, 0)) is None
    if is_transposed and not Matrix(None, content).is_by_channel:
        return None
    if (columns := numbers(old.channel_shape if is_transposed else old.column_shape, 1)) is None:
        return None
    arrays["indices"] = arrange(content.indices)
    spec = dataclasses.replace(old, shape=arrays["indices"].shape, axis=(0,))
    if rows is None:  # As a tied decoder reads it. The scales are now those of the columns.
        scales = arrays["grid_scales"].ravel()[columns]
        arrays["columns"] = np.stack([scales, np.zeros_like(scales)])
        arrays["grid_scales"] = np.ones((spec.channels, 1))
        return Codebook.from_arrays(dataclasses.replace(spec, column_factors=True), arrays)

    if old.column_factors:
        arrays["columns"] = arrays["columns"][:, columns]
    if old.is_grid:
        length = old.block_size or len(columns)
        blocks = columns // old.block_size if old.block_size else np.zeros_like(columns)
        if len(columns) % length or np.ptp(blocks.reshape(-1, length), 1).any():
            return None
        scales = _codebooks.channels_first(arrays["grid_scales"], old.axis)
        arrays["grid_scales"] = scales[rows][:, blocks[::length]]
    else:
        for role in ("groups", "channel_scales") if old.group_bits else ("centroids",):
            arrays[role] = arrays[role][rows]
    return Codebook.from_arrays(spec, arrays)
