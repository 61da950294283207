"""How a clustered weight is stored, and the one function that turns it back into values.

A weight is a `Spec` and some arrays, each named by its role. Sizes, the checks on a file and
every runtime's decoder are all derived from this file.

A new kind of codebook starts here: give `Scheme` a field, list its arrays in `Spec.arrays`, and
add its step to `decode`. It then needs only its names: an attribute of the public `Codebook`
(codebook.py), and its stored form (_packed_file/manifest.py).
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (It teaches NumPy the name "bfloat16".)
import numpy as np

from weightbook._base.packing import index_bits, index_type, packed_size
from weightbook._codebooks.ops import NUMPY, KernelOps, Ops
from weightbook._codebooks.scheme import Scheme

# A weight's arrays by role. Those that hold floats may be tensors of the runtime that decodes.
Arrays = Mapping[str, Any]

FLOAT_TYPES = "float16", "bfloat16", "float32", "float64"


class ArraySpec(NamedTuple):
    """The shape and type of one array. A packed file keeps `bits` of each value, if given."""

    shape: tuple[int, ...]
    dtype: str
    bits: int | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclasses.dataclass(frozen=True)
class _Tensor:
    """A base that puts these fields first among the arguments of `Spec`."""

    shape: tuple[int, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class Spec(Scheme, _Tensor):
    """Everything about a clustered weight except the contents of its arrays.

    A channel is the part of a weight at one position of `axis`, such as the weights of one
    unit of a Dense layer. A column is one position within a channel, across all channels.

    >>> from weightbook._codebooks import Spec
    >>> spec = Spec((64, 10), "float32", clusters=16, axis=(1,))
    >>> {role: array.shape for role, array in spec.arrays().items()}
    {'centroids': (10, 16), 'indices': (64, 10)}
    >>> spec.nbytes  # 160 floats, and 640 indices of 4 bits.
    960

    Attributes, besides those of `Scheme`:
        shape: The weight's shape.
        dtype: The type of the weight, and of its centroids.
        axis: The consecutive axes that count the channels. Each channel has its own codebook
            unless there are groups. With None, the whole weight has one codebook.
        group_sizes: The number of channels in each group. Only the packed size depends on it.
    """

    axis: tuple[int, ...] | None = None
    group_sizes: tuple[int, ...] = dataclasses.field(default=(), kw_only=True)

    @classmethod
    def of(
        cls, scheme: Scheme, shape: Sequence[int], dtype: str, axis: tuple[int, ...] | None
    ) -> "Spec":
        return cls(tuple(shape), dtype, axis=axis, **vars(scheme))

    @property
    def scheme(self) -> Scheme:
        return Scheme(**{f.name: getattr(self, f.name) for f in dataclasses.fields(Scheme)})

    def in_words(self) -> str:
        if self.is_coded:
            return "entropy-coded integers, with a scale for each channel and column"
        if self.is_grid:
            unit = f"block of {self.block_size}" if self.block_size else "channel"
            return f"{self.bits}-bit integers, with a scale for each {unit}"
        words = f"{self.clusters} clusters ({self.bits}-bit)"
        if not (widths := self.group_bits):
            return words if self.axis is None else f"{words} in each of {self.channels} channels"
        if (low := min(widths)) < self.bits:
            words = f"{2**low} to {self.clusters} clusters ({low}- to {self.bits}-bit)"
        if len(widths) > 1:
            words += f" in each of {len(widths)} groups"
        return f"{words}, scaled by channel"

    def arrays(self) -> dict[str, ArraySpec]:
        """The arrays that `decode` takes, by role."""
        arrays = {
            "centroids": ArraySpec(self.table_shape, self.dtype),
            "indices": ArraySpec(self.shape, index_type(self.clusters)),
        }
        if self.group_bits:
            # The groups' codebooks may differ in length, so they are stored end to end.
            arrays["centroids"] = ArraySpec((int(self.lengths.sum()),), self.dtype)
            arrays["groups"] = ArraySpec((self.channels,), "uint8", index_bits(len(self.lengths)))
            arrays["channel_scales"] = ArraySpec((self.channels,), "float16")
        if self.is_grid:
            del arrays["centroids"]
            # These are the types that LiteRT takes.
            dtype = "float16" if self.block_size else "float32"
            arrays["grid_scales"] = ArraySpec(self.scales_shape, dtype)
        if self.column_factors:
            arrays["columns"] = ArraySpec((2, math.prod(self.column_shape)), "float32")
        return arrays

    def packed_arrays(self) -> dict[str, ArraySpec]:
        """The same arrays in a packed file, where narrow integers are streams of bits."""
        arrays = self.arrays()
        for role, (shape, _, bits) in arrays.items():
            if bits:
                arrays[role] = ArraySpec((packed_size(math.prod(shape), bits),), "uint8")
        size = sum(packed_size(count, bits) for bits, count in self.index_counts().items())
        return arrays | {"indices": ArraySpec((size,), "uint8")}

    @property
    def nbytes(self) -> int:
        """The size of the packed arrays."""
        return sum(array.nbytes for array in self.packed_arrays().values())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def blank_indices(self) -> np.ndarray:
        """Valid indices that take no memory, for a codebook whose other arrays are what matters."""
        index = np.array(self.zero_index if self.is_grid else 0, index_type(self.clusters))
        return np.broadcast_to(index, self.shape)

    # Channels and columns.

    @property
    def channels(self) -> int:
        return math.prod(self.channel_shape)

    @property
    def channel_shape(self) -> tuple[int, ...]:
        """The shape in which a value for each channel broadcasts against the weight."""
        return tuple(n if a in (self.axis or ()) else 1 for a, n in enumerate(self.shape))

    @property
    def column_shape(self) -> tuple[int, ...]:
        """The shape in which a value for each column broadcasts against the weight."""
        return tuple(1 if a in (self.axis or ()) else n for a, n in enumerate(self.shape))

    # The scales of a grid.

    @property
    def block_axis(self) -> int:
        """The axis that blocks run along: the last one that does not count channels."""
        return max(a for a in range(len(self.shape)) if a not in (self.axis or ()))

    @property
    def scales_shape(self) -> tuple[int, ...]:
        if not self.block_size:
            return self.channel_shape
        along = self.block_axis
        return tuple(n // self.block_size if a == along else n for a, n in enumerate(self.shape))

    @property
    def split_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Shapes for the weight and for its scales, in which the two broadcast together."""
        if not self.block_size:
            return self.shape, self.channel_shape
        end = self.block_axis + 1
        before, after = self.scales_shape[:end], self.shape[end:]
        return (*before, self.block_size, *after), (*before, 1, *after)

    @property
    def integers(self) -> np.ndarray:
        """The centroids of a grid."""
        return (np.arange(self.clusters) - self.zero_index).astype(self.dtype)

    # The widths of the indices.

    @property
    def mean_bits(self) -> float:
        if not self.group_bits:
            return self.bits
        return sum(bits * count for bits, count in self.index_counts().items()) / self.size

    def index_counts(self) -> dict[int, int]:
        """How many indices there are of each width, narrowest first."""
        if not self.group_bits:
            return {self.bits: self.size}
        counts: dict[int, int] = {}
        # Without `group_sizes`, as in a Spec made before the groups are known, this is empty.
        for bits, channels in sorted(zip(self.group_bits, self.group_sizes, strict=False)):
            if channels:
                counts[bits] = counts.get(bits, 0) + channels * (self.size // self.channels)
        return counts

    def with_group_sizes(self, arrays: Arrays) -> "Spec":
        """This Spec, with `group_sizes` counted from the weight's arrays."""
        if not self.group_bits:
            return self
        sizes = np.bincount(arrays["groups"], minlength=len(self.group_bits))
        return dataclasses.replace(self, group_sizes=tuple(sizes.tolist()))

    # The centroids as a table with a row for each codebook, which is how `Codebook` has them.

    @property
    def table_shape(self) -> tuple[int, ...]:
        if self.axis is None or self.is_grid:
            return (self.clusters,)
        return len(self.group_bits) or self.channels, self.clusters

    def to_table(self, centroids: Any, ops: Ops) -> Any:
        """`arrays["centroids"]` as that table. A shorter codebook repeats its last centroid."""
        if not self.group_bits:
            return centroids
        return ops.gather(centroids, _padded_positions(self.group_bits))

    def from_table(self, table: np.ndarray) -> np.ndarray:
        """Undoes `to_table`."""
        if not self.group_bits:
            return table
        return table[np.arange(self.clusters) < self.lengths[:, None]]

    # With the arrays of a weight.

    def channel_table(self, arrays: Arrays, ops: Ops, channels: Any = None) -> Any:
        """The centroids that each channel chooses from: `[channels, k]`, or `[k]` with no axis.

        `channels` picks some of the rows. This needs no indices, and `groups` may be a tensor too.
        A grid in blocks gives the centroids of each channel's first block.
        """

        def of_channels(values: Any) -> Any:
            return values if channels is None or self.axis is None else ops.gather(values, channels)

        if self.is_grid:
            scales = arrays["grid_scales"].reshape(layout(self.scales_shape, self.axis))[0, :, :1]
            return of_channels(scales) * self.integers
        if not self.group_bits:
            return of_channels(arrays["centroids"])
        groups = of_channels(_cast(arrays["groups"], "int32"))
        scales = of_channels(_cast(arrays["channel_scales"], self.dtype))
        table = ops.gather(self.to_table(arrays["centroids"], ops), groups)
        return ops.multiply(table, _reshaped(scales, [-1, 1], ops))

    def apply_column_factors(self, arrays: Arrays, values: Any, ops: Ops) -> Any:
        """The last step of `decode`: scales and offsets each column, if the weight has factors."""
        if not self.column_factors:
            return values
        factors = _reshaped(arrays["columns"], [2, *self.column_shape], ops)
        return ops.add(ops.multiply(values, factors[0]), factors[1])

    def remove_column_factors(self, arrays: Arrays, values: Any, ops: Ops) -> Any:
        """Undoes `apply_column_factors`, so that values can be compared with `channel_table`."""
        if not self.column_factors:
            return values
        factors = _reshaped(arrays["columns"], [2, *self.column_shape], ops)
        return (values - factors[1]) / factors[0]

    def channels_by_width(self, arrays: Arrays) -> dict[int, np.ndarray]:
        """The channels whose indices have each width, narrowest first."""
        if not self.group_bits:
            return {self.bits: np.arange(self.channels)}
        widths = np.take(self.group_bits, arrays["groups"])
        return {int(bits): np.flatnonzero(widths == bits) for bits in np.unique(widths)}

    def indices_are_in_range(self, arrays: Arrays) -> bool:
        """Whether each index has a centroid. `decode` takes that on trust."""
        if not self.group_bits:
            return bool(arrays["indices"].max() < self.clusters)
        largest = np.asarray(arrays["indices"]).reshape(layout(self.shape, self.axis)).max((0, 2))
        return bool((largest < 2 ** np.take(self.group_bits, arrays["groups"])).all())

    def nearest_on_grid(self, arrays: Arrays, values: np.ndarray) -> np.ndarray:
        """The indices that come nearest to `values`, with the scales in `arrays`."""
        shape, scales_shape = self.split_shapes
        values = self.remove_column_factors(arrays, values, NUMPY).reshape(shape)
        integers = np.rint(values / arrays["grid_scales"].astype(np.float32).reshape(scales_shape))
        integers = np.clip(np.nan_to_num(integers), *self.integer_range)
        return (integers + self.zero_index).astype(np.uint8).reshape(self.shape)


def decode(spec: Spec, arrays: Arrays, ops: Ops) -> Any:
    """The weight's values, computed with `ops`.

    >>> from weightbook._codebooks import NUMPY, Spec, decode
    >>> arrays = {"centroids": np.array([-0.5, 2.0]), "indices": np.array([1, 0, 1])}
    >>> decode(Spec((3,), "float64", clusters=2), arrays, NUMPY).tolist()
    [2.0, -0.5, 2.0]
    """
    if spec.is_grid:
        values = _scaled_integers(spec, arrays, ops)
    elif isinstance(ops, KernelOps):
        values = ops.look_up(spec.channel_table(arrays, ops), arrays["indices"], spec.axis)
    else:
        values = _look_up(spec, arrays, ops)
    return spec.apply_column_factors(arrays, values, ops)


def _scaled_integers(spec: Spec, arrays: Arrays, ops: Ops) -> Any:
    if isinstance(ops, KernelOps):
        integers = ops.look_up(spec.integers, arrays["indices"], None)
    else:
        integers = ops.gather(spec.integers, arrays["indices"])
    shape, scales_shape = spec.split_shapes
    scales = _reshaped(_cast(arrays["grid_scales"], spec.dtype), scales_shape, ops)
    return ops.reshape(ops.multiply(ops.reshape(integers, shape), scales), spec.shape)


def _look_up(spec: Spec, arrays: Arrays, ops: Ops) -> Any:
    """Each value's centroid, by one gather from all the codebooks laid end to end.

    This gives the same bits as a lookup in `channel_table`, without making that table, which
    can be larger than the weight.
    """
    centroids, positions = _reshaped(arrays["centroids"], [-1], ops), arrays["indices"]
    if spec.axis is not None:
        if spec.group_bits:
            starts = _padded_positions(spec.group_bits)[arrays["groups"], 0]
        else:
            starts = ops.arange(spec.channels * spec.clusters, spec.clusters)
        positions = ops.add(positions, _reshaped(starts, spec.channel_shape, ops))
    values = ops.gather(centroids, positions)
    if spec.group_bits:
        scales = _cast(arrays["channel_scales"], spec.dtype)
        values = ops.multiply(values, _reshaped(scales, spec.channel_shape, ops))
    return values


def layout(shape: tuple[int, ...], axis: tuple[int, ...] | None) -> tuple[int, int, int]:
    """A shape as `[outer, channels, inner]`: the sizes before, of and after the channel axes."""
    first, end = (axis[0], axis[-1] + 1) if axis else (0, 0)
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


def channels_first(array: np.ndarray, axis: tuple[int, ...] | None) -> np.ndarray:
    """A weight, or its indices or scales, as the matrix `[channels, columns]`."""
    rows = array.reshape(layout(array.shape, axis)).swapaxes(0, 1)
    return rows.reshape(len(rows), -1)


def from_channels(rows: np.ndarray, shape: tuple[int, ...], axis: tuple[int, ...] | None) -> Any:
    """Undoes `channels_first`."""
    outer, channels, inner = layout(shape, axis)
    return np.ascontiguousarray(rows.reshape(channels, outer, inner).swapaxes(0, 1)).reshape(shape)


def _padded_positions(group_bits: tuple[int, ...]) -> np.ndarray:
    """Where each entry of the `[codebooks, k]` table is, among codebooks laid end to end."""
    lengths = 2 ** np.array(group_bits)[:, None]
    return np.cumsum(lengths, 0) - lengths + np.minimum(np.arange(lengths.max()), lengths - 1)


def _reshaped(values: Any, shape: Sequence[int], ops: Ops) -> Any:
    # A NumPy array is reshaped at once, so that an exported graph gets no operator for it.
    return values.reshape(shape) if isinstance(values, np.ndarray) else ops.reshape(values, shape)


def _cast(values: Any, dtype: str) -> Any:
    """Widens a stored array for computing. A tensor must have the wider type already."""
    return values.astype(dtype, copy=False) if isinstance(values, np.ndarray) else values
