"""The Triton version of each job: which kernels it launches, on what, and with which results.

Values and indices have the shape `[outer, channels, inner]`, codebooks have the shape
`[channels, k]`, and ids are a vector. In a job "in groups", there is a codebook for each group
instead, and `groups` and `scales` give each channel's group and its factor for that codebook.
`snap` is in groups if it is given those two, as its `grouping`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from weightbook._base import packing
from weightbook.kernels._triton import tile_sizes, tiling
from weightbook.kernels._triton.calls import Call, Kernel, Launcher, Size

# The sums that each thread can keep in shared memory take 32 KB, of the 48 KB that a program gets.
_MAX_THREAD_BYTES = 1024
# The kernels that handle the codebooks alone have too little work to need tuning.
_SMALL_KERNEL_WARPS, _SMALL_KERNEL_BLOCK = 8, 1024
_NO_GROUPS = {"groups": None, "scales": None}


def snap(
    launcher: Launcher, values: Any, codebooks: Any, *grouping: Any, gather: bool
) -> Sequence[Any]:
    """The indices of the nearest centroids and, with `gather`, those centroids."""
    layout, k = launcher.shape_of(values), codebooks.shape[-1]
    levels, count = packing.index_bits(k), codebooks.shape[0] if grouping else layout[1]
    trees = _build_trees(launcher, codebooks, count)
    # The bounds, the leaves and the centroids each take a word of shared memory.
    constants, grid = tiling.for_lookups(layout, k, 3 * 4 * 2**levels, count if grouping else None)
    constants["ROWS"] = constants["CHANNELS"]
    if grouping and constants["STAGED"]:
        constants["ROWS"] = min(constants["ROWS"], 1 << (count - 1).bit_length())
    results = [(layout, packing.index_type(k))]
    if gather:
        results.append((layout, codebooks.dtype.name))
    else:
        constants["snapped"] = None
    constants |= {"K": k, "LEVELS": levels} | ({} if grouping else _NO_GROUPS)
    kernel = Kernel.named("nearest.snap", tile_sizes.current().warps, **constants)
    call = Call(kernel, grid, [*layout, count] if grouping else layout, results)
    return launcher.launch(call, values, codebooks, *grouping, *trees)


def gather_centroids(launcher: Launcher, indices: Any, codebooks: Any) -> Sequence[Any]:
    layout, k = launcher.shape_of(indices), codebooks.shape[-1]
    constants, grid = tiling.for_lookups(layout, k, k * max(4, _size(codebooks.dtype.name)))
    kernel = Kernel.named("gather.gather_centroids", tile_sizes.current().warps, K=k, **constants)
    call = Call(kernel, grid, layout, [(layout, codebooks.dtype.name)])
    return launcher.launch(call, indices, codebooks)


def centroid_gradient(launcher: Launcher, gradient: Any, indices: Any, k: int) -> Sequence[Any]:
    """Sums in one or two stages, in an order that depends on the shape alone."""
    layout, dtype = launcher.shape_of(indices), gradient.dtype.name
    in_shared_memory = k * _size(_sum_type(dtype)) <= _MAX_THREAD_BYTES
    constants, grid = _summing(launcher, gradient, indices, k, None)
    if in_shared_memory:
        constants |= {"IN_FLIGHT": tile_sizes.current().sums_in_flight, **_NO_GROUPS}
    name = "sum_on_chip" if in_shared_memory else "sum_in_memory"
    kernel, count = Kernel.named(f"gradient.{name}", 1, K=k, **constants), grid[2]
    if count == 1 and (in_shared_memory or dtype == _sum_type(dtype)):  # The part is the result.
        call = Call(kernel, grid, layout, [((layout[1], k), dtype)])
        return launcher.launch(call, gradient, indices)
    call = Call(kernel, grid, layout, [((count, layout[1], k), _sum_type(dtype))])
    return _sum_parts(launcher, launcher.launch(call, gradient, indices)[0], dtype)


def centroid_gradient_in_groups(
    launcher: Launcher, gradient: Any, indices: Any, groups: Any, scales: Any, count: int, k: int
) -> Sequence[Any]:
    """There are `count` groups, and k is at most 256."""
    layout, dtype = launcher.shape_of(indices), gradient.dtype.name
    constants, grid = _summing(launcher, gradient, indices, k, count)
    constants["IN_FLIGHT"] = tile_sizes.current().sums_in_flight
    kernel = Kernel.named("gradient.sum_on_chip", 1, K=k, **constants)
    parts = (grid[1] * grid[2], count, k), _sum_type(dtype)
    call = Call(kernel, grid, [*layout, count], [parts])
    return _sum_parts(launcher, launcher.launch(call, gradient, indices, groups, scales)[0], dtype)


def gather_rows(launcher: Launcher, table: Any, ids: Any) -> Sequence[Any]:
    call = _row_call(launcher, "gather_rows", table, ids, table.shape[1], table.dtype.name)
    return launcher.launch(call, table, ids)


def gather_packed_rows(
    launcher: Launcher, packed: Any, codebooks: Any, ids: Any, width: int, axis: int | None
) -> Sequence[Any]:
    k = codebooks.shape[-1]
    bits = packing.index_bits(k)
    constants = {"K": k, "BITS": bits, "SPAN": packing.span(bits), "AXIS": axis}
    call = _row_call(
        launcher, "gather_packed_rows", packed, ids, width, codebooks.dtype.name, **constants
    )
    return launcher.launch(call, packed, codebooks, ids)


def _build_trees(launcher: Launcher, codebooks: Any, count: Size) -> Sequence[Any]:
    k = codebooks.shape[-1]
    leaves = 2 ** packing.index_bits(k)
    # A program makes own x others comparisons at a time, which must fit in its registers.
    # Short codebooks come in thousands, which small programs serve best. A long one comes alone.
    others, warps = (min(leaves, 8), 2) if leaves <= 256 else (32, _SMALL_KERNEL_WARPS)
    own = min(leaves, 64)
    constants = {"K": k, "LEAVES": leaves, "OWN": own, "OTHERS": others}
    kernel = Kernel.named("nearest.build_trees", warps, **constants)
    grid = (
        leaves // own,
        tiling.programs(count, 1, tile_sizes.current().programs * own // leaves),
        1,
    )
    results = [((count, leaves), dtype) for dtype in ("float32", packing.index_type(k))]
    return launcher.launch(Call(kernel, grid, [count], results), codebooks)


def _summing(
    launcher: Launcher, gradient: Any, indices: Any, k: int, groups: int | None
) -> tiling.Tiling:
    sum_bytes = _size(_sum_type(gradient.dtype.name))
    sum_size = sum_bytes / (_size(gradient.dtype.name) + _size(indices.dtype.name))
    large_table = _MAX_THREAD_BYTES // 2 < k * sum_bytes <= _MAX_THREAD_BYTES
    return tiling.for_sums(launcher.shape_of(indices), k, groups, sum_size, large_table)


def _sum_parts(launcher: Launcher, parts: Any, dtype: str) -> Sequence[Any]:
    count, codebooks, k = launcher.shape_of(parts)
    # Many parts go with few codebooks, and few with many. So the tile is either tall or wide.
    rows = 256 if count > 64 else 4 if count > 4 else 1
    columns = _SMALL_KERNEL_BLOCK // rows
    kernel = Kernel.named("parts.sum_parts", _SMALL_KERNEL_WARPS, PARTS=rows, COLUMNS=columns)
    grid = tiling.programs(codebooks * k, columns, tile_sizes.current().programs), 1, 1
    call = Call(kernel, grid, [count, codebooks * k], [((codebooks, k), dtype)])
    return launcher.launch(call, parts)


def _row_call(
    launcher: Launcher, name: str, table: Any, ids: Any, width: int, dtype: str, **constants: Any
) -> Call:
    """The call of a kernel in `device.embedding`, which writes one row for each id."""
    count, rows = launcher.shape_of(ids)[0], launcher.shape_of(table)[0]
    tile, grid = tiling.for_rows(count, width)
    kernel = Kernel.named(f"embedding.{name}", tile_sizes.current().warps, **tile, **constants)
    return Call(kernel, grid, [count, rows], [((count, width), dtype)])


def _sum_type(dtype: str) -> str:
    return "float32" if dtype.endswith("float16") else dtype


def _size(dtype: str) -> int:
    return np.dtype(dtype).itemsize
