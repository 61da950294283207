"""A manifest is the JSON in which a file describes its weights, with one entry for each.

The packed file and the checkpoint both have one. This module writes a weight's `Spec` into its
entry and reads it back. A file may be damaged or forged, so nothing in an entry is trusted.
"""

import contextlib
import dataclasses
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from weightbook._codebooks.codebook import Codebook, Content
from weightbook._codebooks.grids import GRID_BITS, coded_spec
from weightbook._codebooks.packing import MAX_CLUSTERS
from weightbook._codebooks.spec import FLOAT_TYPES, Arrays, Spec, indices_are_in_range

Entry = dict[str, Any]

# The `encoding` of an entry that has a codebook.
KINDS = ("codebook", "grouped", "grid", "coded")
_VERSION_THAT_ADDED = {"grid": 2, "coded": 3, "sparse": 5}

_MAX_AXES = 32  # The most that NumPy 1 allows.
_MAX_VALUES = 2**48  # More than any memory holds, and far from overflowing a size in bits.
_MAX_GROUPS = 256  # A channel's group is a uint8.
_MAX_GROUP_BITS = 8  # So is an index in a group.


class Damaged(Exception):
    """What is wrong with a file. `reporting_damage` adds the file's name."""


def require(condition: Any, cause: str) -> None:
    if not condition:
        raise Damaged(cause)


@contextlib.contextmanager
def reporting_damage(path: str, *library_errors: type[Exception]) -> Iterator[None]:
    """Turns any failure to make sense of a file into a ValueError that names the file."""
    malformed = KeyError, IndexError, TypeError, AttributeError, OverflowError, RecursionError
    caught: tuple[type[Exception], ...] = (Damaged, zlib.error, *library_errors, *malformed)
    try:
        yield
    except caught as error:
        cause = str(getattr(error, "message", error))[:300]
        if isinstance(error, malformed):
            cause = f"its manifest is malformed ({type(error).__name__}: {cause})"
        raise ValueError(f"{path} is damaged: {cause}. Copy or save it again.") from error


def check_version(path: str, version: Any, newest: int) -> None:
    require(type(version) is int and version >= 1, "it has no valid format version")
    if version > newest:
        raise ValueError(
            f"{path} has format version {version}, and this weightbook reads up to {newest}. "
            "Upgrade weightbook."
        )


def oldest_version(entries: Iterable[Entry]) -> int:
    """The version to write: the oldest that has these encodings, for older releases to read."""
    parts = (part for entry in entries for part in entry["encoding"].split("+"))
    return max((_VERSION_THAT_ADDED.get(part, 1) for part in parts), default=1)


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


def spec_fields(spec: Spec) -> Entry:
    """The fields that describe a codebook. The shapes of its tensors tell the rest."""
    if spec.is_coded:
        return {"encoding": "coded", "axis": spec.axis}
    if spec.is_grid:
        return {"encoding": "grid", "axis": spec.axis, "bits": spec.bits, "block": spec.block_size}
    if spec.group_bits:
        return {"encoding": "grouped", "axis": spec.axis, "bits": spec.group_bits}
    return {"encoding": "codebook", "axis": spec.axis}


def read_spec(entry: Entry, shapes: Mapping[str, tuple[int, ...]]) -> Spec:
    """Reads what `spec_fields` wrote, given the shapes of the weight's tensors by role."""
    key, shape, dtype = key_shape_dtype(entry)
    axis = None if entry["axis"] is None else tuple(entry["axis"])
    if axis is not None:
        consecutive = axis and axis == tuple(range(axis[0], axis[0] + len(axis)))
        exist = all(type(a) is int and 0 <= a < len(shape) for a in axis)
        require(consecutive and exist, f"{key} claims the axes {axis}")
    require(dtype in FLOAT_TYPES and math.prod(shape), f"{key} cannot have a codebook")

    if entry["encoding"].startswith(("grid", "coded")):
        has_columns = axis and len(axis) < len(shape)
        require(has_columns and dtype == "float32", f"{key} cannot be on a grid")
    if entry["encoding"] == "coded":
        return coded_spec(shape, axis)
    if entry["encoding"].startswith("grid"):
        bits, block = entry["bits"], entry["block"]
        require(type(bits) is int and bits in GRID_BITS, f"{key} claims the width {bits}")
        spec = Spec(shape, dtype, 2**bits, axis, (), (), "columns" in shapes, True, block)
        is_size = type(block) is int and block >= 0 and block != 1
        fits = is_size and not (block and shape[spec.block_axis] % block)
        require(fits, f"{key} claims blocks of {block}")
        return spec
    if entry["encoding"].startswith("grouped"):
        bits = tuple(entry["bits"])
        are_widths = all(type(b) is int and 1 <= b <= _MAX_GROUP_BITS for b in bits)
        require(are_widths and 1 <= len(bits) <= _MAX_GROUPS, f"{key} claims the widths {bits[:9]}")
        require(axis and dtype == "float32", f"{key} cannot have groups")
        return Spec(shape, dtype, 2 ** max(bits), axis, bits, column_factors="columns" in shapes)
    table = shapes.get("centroids")
    clusters = table[-1] if table else 0
    require(1 <= clusters <= MAX_CLUSTERS, f"the centroids of {key} do not fit it")
    return Spec(shape, dtype, clusters, axis)


def checked_group_sizes(key: str, spec: Spec, arrays: Arrays) -> Spec:
    """`spec.with_group_sizes`, for groups that came from a file."""
    spec = spec.with_group_sizes(arrays)
    require(len(spec.group_sizes) == len(spec.group_bits), f"the groups of {key} do not fit it")
    return spec


def checked_codebook(key: str, spec: Spec, arrays: Arrays) -> Codebook:
    """`Codebook.from_arrays`, for arrays of the right shapes that came from a file."""
    spec = checked_group_sizes(key, spec, arrays)
    if spec.is_grid:
        require((arrays["grid_scales"] > 0).all(), f"a scale of {key} is not above zero")
    require(indices_are_in_range(spec, arrays), f"an index of {key} is beyond its centroids")
    return Codebook.from_arrays(spec, arrays)
