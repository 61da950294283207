"""A manifest is the JSON in which a file describes its weights, with one entry for each.

The packed file and the checkpoint both have one. This module writes a weight's `Spec` into its
entry and reads it back, and a wrapper's config stores a `Scheme` in the same form. A file may be
damaged or forged, so nothing in an entry is trusted.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from weightbook._base.damage import require
from weightbook._base.packing import MAX_CLUSTERS
from weightbook._codebooks import (
    CODED,
    FLOAT_TYPES,
    GRID_BITS,
    Codebook,
    Content,
    Scheme,
    Spec,
    grid_scheme,
)

Entry = dict[str, Any]

# The `encoding` of an entry that has a codebook.
KINDS = ("codebook", "grouped", "grid", "coded")

_MAX_AXES = 32  # The most that NumPy 1 allows.
_MAX_VALUES = 2**48  # More than any memory holds, and far from overflowing a size in bits.
_MAX_GROUPS = 256  # A channel's group is a uint8.
_MAX_GROUP_BITS = 8  # So is an index in a group.


@dataclasses.dataclass(frozen=True)
class StoredWeight:
    """A weight in a file. `load` reads and checks its content, each time it is called."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    entry: Entry
    load: Callable[[], Content]

    @classmethod
    def of(cls, entry: Entry, load: Callable[[Entry], Content]) -> "StoredWeight":
        return cls(*key_shape_dtype(entry), entry, lambda: load(entry))


def new_entry(key: str, variable: Any) -> Entry:
    """The fields that every weight has."""
    return {"key": key, "shape": list(variable.shape), "dtype": variable.dtype}


def key_shape_dtype(entry: Entry) -> tuple[str, tuple[int, ...], str]:
    """Reads what `new_entry` wrote."""
    key, shape, dtype = entry["key"], tuple(entry["shape"]), entry["dtype"]
    require(isinstance(key, str) and isinstance(dtype, str), "a weight has no key or type")
    are_sizes = len(shape) <= _MAX_AXES and all(type(n) is int and n >= 0 for n in shape)
    plausible = are_sizes and math.prod(shape) < _MAX_VALUES
    require(plausible, f"{key} claims the shape {shape[:_MAX_AXES]}")
    return key, shape, dtype


def scheme_fields(scheme: Scheme) -> Entry:
    """The stored form of a scheme. A file's tensors tell what it leaves out: see `read_scheme`."""
    if scheme.is_coded:
        return {"encoding": "coded"}
    if scheme.is_grid:
        sizes = {"bits": scheme.bits, "clusters": scheme.clusters, "block": scheme.block_size}
        return {"encoding": "grid"} | sizes
    if scheme.group_bits:
        return {"encoding": "grouped", "bits": list(scheme.group_bits)}
    return {"encoding": "codebook"}


def read_scheme(
    key: str, fields: Mapping[str, Any], has_columns: bool, clusters: int = 0
) -> Scheme:
    """Reads what `scheme_fields` wrote. Only a plain codebook needs its `clusters` given."""
    kind = fields["encoding"].partition("+")[0]
    if kind == "coded":
        return CODED
    if kind == "grid":
        bits, block = fields["bits"], fields["block"]
        require(type(bits) is int and bits in GRID_BITS, f"{key} claims the width {bits}")
        require(type(block) is int and block >= 0 and block != 1, f"{key} claims blocks of {block}")
        clusters = fields.get("clusters", 2**bits)  # Older formats have every integer of the width.
        fits = type(clusters) is int and clusters in (2**bits, grid_scheme(bits, block).clusters)
        require(fits, f"{key} claims {clusters} integers")
        return Scheme(clusters, column_factors=has_columns, is_grid=True, block_size=block)
    if kind == "grouped":
        bits = tuple(fields["bits"])
        are_widths = all(type(b) is int and 1 <= b <= _MAX_GROUP_BITS for b in bits)
        require(are_widths and 1 <= len(bits) <= _MAX_GROUPS, f"{key} claims the widths {bits[:9]}")
        return Scheme(2 ** max(bits), group_bits=bits, column_factors=has_columns)
    require(1 <= clusters <= MAX_CLUSTERS, f"the centroids of {key} do not fit it")
    return Scheme(clusters)


def spec_fields(spec: Spec) -> Entry:
    """The fields that a codebook adds to `new_entry`."""
    return scheme_fields(spec) | {"axis": spec.axis}


def read_spec(entry: Entry, shapes: Mapping[str, tuple[int, ...]]) -> Spec:
    """Reads what `spec_fields` wrote, given the shapes of the weight's tensors by role."""
    key, shape, dtype = key_shape_dtype(entry)
    axis = None if entry["axis"] is None else tuple(entry["axis"])
    if axis is not None:
        consecutive = axis and axis == tuple(range(axis[0], axis[0] + len(axis)))
        exist = all(type(a) is int and 0 <= a < len(shape) for a in axis)
        require(consecutive and exist, f"{key} claims the axes {axis}")
    require(dtype in FLOAT_TYPES and math.prod(shape), f"{key} cannot have a codebook")
    table = shapes.get("centroids") or (0,)
    spec = Spec.of(read_scheme(key, entry, "columns" in shapes, table[-1]), shape, dtype, axis)
    if spec.is_grid:
        has_columns, block = axis and len(axis) < len(shape), spec.block_size
        require(has_columns and dtype == "float32", f"{key} cannot be on a grid")
        require(not (block and shape[spec.block_axis] % block), f"{key} claims blocks of {block}")
    require(not spec.group_bits or (axis and dtype == "float32"), f"{key} cannot have groups")
    return spec


def checked_group_sizes(key: str, spec: Spec, arrays: Mapping[str, Any]) -> Spec:
    """`spec.with_group_sizes`, for groups that came from a file."""
    spec = spec.with_group_sizes(arrays)
    require(len(spec.group_sizes) == len(spec.group_bits), f"the groups of {key} do not fit it")
    return spec


def checked_codebook(key: str, spec: Spec, arrays: Mapping[str, Any]) -> Codebook:
    """`Codebook.from_arrays`, for arrays of the right shapes that came from a file."""
    spec = checked_group_sizes(key, spec, arrays)
    if spec.is_grid:
        require((arrays["grid_scales"] > 0).all(), f"a scale of {key} is not above zero")
    require(spec.indices_are_in_range(arrays), f"an index of {key} is beyond its centroids")
    return Codebook.from_arrays(spec, arrays)
