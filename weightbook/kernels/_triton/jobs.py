"""Plans each job: which Triton kernels it launches, with which constants, grid and results.

A job hands its launches to a `Launcher`, of which TensorFlow, JAX and Triton's interpreter each
have one. So all three launch the same kernels in the same way. Values and indices have the shape
`[outer, channels, inner]`, codebooks have the shape `[channels, k]`, and ids are a vector.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Protocol

from weightbook import _codebooks

_WARP_SIZE = 32
# The warps in a program. Every supported GPU can run several such programs on one multiprocessor.
WARPS = 8
# With four, loads and stores of every type share one layout in registers, and nothing has to pass
# through shared memory.
_VALUES_PER_THREAD = 4
# The values in a tile.
BLOCK = _VALUES_PER_THREAD * _WARP_SIZE * WARPS
# Where each column is a channel, a narrow tile keeps its codebooks in the cache.
_MAX_TILE_CHANNELS = 32
# A wider row of an embedding table is read in several steps. 128 is what one warp loads at once.
_MAX_ROW_COLUMNS = _VALUES_PER_THREAD * _WARP_SIZE
# Enough to fill any GPU many times over. In a larger tensor, a program takes several tiles.
MAX_PROGRAMS = 2**14
# Each program of a sum ends in a reduction across its threads, so fewer are better.
_MAX_SUMMING_PROGRAMS = 2**11
# For a size that is not known yet: about as many as a GPU runs at once.
_GUESSED_PROGRAMS = 2**10
# Appended to the sizes. If they were all equal, XLA would launch a kernel to fill their vector.
END_OF_SIZES = -1

# An integer, or a scalar tensor where the size is not known while tracing.
Size = Any
Grid = tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A function in the package `device`, with values for its constants.

    Its pointers are the sizes as int64, the operands, and the results, in that order.
    """

    module: str
    name: str
    constants: tuple[tuple[str, Any], ...]


@dataclasses.dataclass(frozen=True)
class Call:
    """One launch of a kernel."""

    kernel: Kernel
    grid: Grid
    sizes: Sequence[Size]
    results: Sequence[tuple[Sequence[Size], str]]  # The shape and type of each.


class Launcher(Protocol):
    """Launches kernels on one framework's arrays."""

    def shape_of(self, array: Any) -> Sequence[Size]: ...
    def launch(self, call: Call, *operands: Any) -> Sequence[Any]: ...


def snap(launcher: Launcher, values: Any, codebooks: Any, gather: bool) -> Sequence[Any]:
    """The indices of the nearest centroids and, with `gather`, those centroids."""
    layout, k = launcher.shape_of(values), codebooks.shape[-1]
    trees = _build_trees(launcher, codebooks, layout[1])
    constants, grid = _tiling(layout, MAX_PROGRAMS)
    results = [(layout, _codebooks.index_type(k))]
    if gather:
        results.append((layout, codebooks.dtype.name))
    else:
        constants["snapped"] = None  # As a constant, it is no longer one of the kernel's pointers.
    kernel = _kernel("nearest.snap", K=k, LEVELS=_codebooks.index_bits(k), **constants)
    return launcher.launch(Call(kernel, grid, layout, results), values, codebooks, *trees)


def gather_centroids(launcher: Launcher, indices: Any, codebooks: Any) -> Sequence[Any]:
    layout = launcher.shape_of(indices)
    constants, grid = _tiling(layout, MAX_PROGRAMS)
    kernel = _kernel("gather.gather_centroids", K=codebooks.shape[-1], **constants)
    call = Call(kernel, grid, layout, [(layout, codebooks.dtype.name)])
    return launcher.launch(call, indices, codebooks)


def centroid_gradient(launcher: Launcher, gradient: Any, indices: Any, k: int) -> Sequence[Any]:
    """Sums in two stages, in an order that depends on the shape alone."""
    layout = launcher.shape_of(indices)
    channels, dtype = layout[1], gradient.dtype.name
    # The sums are kept in registers. There is room for 16 clusters, or for 8 if they have 64 bits.
    clusters = min(k, 8 if dtype.endswith("64") else 16)
    constants, (_, across, count) = _tiling(layout, _MAX_SUMMING_PROGRAMS)
    kernel = _kernel("gradient.sum_tiles", K=k, CLUSTERS=clusters, **constants)
    part_type = "float32" if dtype.endswith("float16") else dtype
    grid = -(-k // clusters), across, count
    call = Call(kernel, grid, layout, [((count, channels, k), part_type)])
    (parts,) = launcher.launch(call, gradient, indices)

    # Many parts go with few channels, and few with many. So the tile is either tall or wide.
    rows = 256 if count > 64 else 4
    kernel = _kernel("gradient.sum_parts", PARTS=rows, COLUMNS=BLOCK // rows)
    grid = _programs(channels * k, BLOCK // rows, MAX_PROGRAMS), 1, 1
    call = Call(kernel, grid, [count, channels * k], [((channels, k), dtype)])
    return launcher.launch(call, parts)


def gather_rows(launcher: Launcher, table: Any, ids: Any) -> Sequence[Any]:
    call = _row_call(launcher, "gather_rows", table, ids, table.shape[1], table.dtype.name)
    return launcher.launch(call, table, ids)


def gather_packed_rows(
    launcher: Launcher, packed: Any, codebooks: Any, ids: Any, width: int, axis: int | None
) -> Sequence[Any]:
    k = codebooks.shape[-1]
    bits = _codebooks.index_bits(k)
    constants = {"K": k, "BITS": bits, "SPAN": _codebooks.span(bits), "AXIS": axis}
    call = _row_call(
        launcher, "gather_packed_rows", packed, ids, width, codebooks.dtype.name, **constants
    )
    return launcher.launch(call, packed, codebooks, ids)


def _build_trees(launcher: Launcher, codebooks: Any, channels: Size) -> Sequence[Any]:
    k = codebooks.shape[-1]
    leaves = 2 ** _codebooks.index_bits(k)
    # A program makes own x others comparisons at a time, which must fit in its registers.
    own, others = min(leaves, 64), min(leaves, 32)
    kernel = _kernel("nearest.build_trees", K=k, LEAVES=leaves, OWN=own, OTHERS=others)
    grid = leaves // own, _programs(channels, 1, MAX_PROGRAMS * own // leaves), 1
    results = [((channels, leaves), dtype) for dtype in ("float32", _codebooks.index_type(k))]
    return launcher.launch(Call(kernel, grid, [channels], results), codebooks)


def _row_call(
    launcher: Launcher, name: str, table: Any, ids: Any, width: int, dtype: str, **constants: Any
) -> Call:
    """The call of a kernel in `device.embedding`, which writes one row for each id."""
    count, rows = launcher.shape_of(ids)[0], launcher.shape_of(table)[0]
    columns = _power_of_two(width, 1, _MAX_ROW_COLUMNS)
    kernel = _kernel(f"embedding.{name}", WIDTH=width, COLUMNS=columns, BLOCK=BLOCK, **constants)
    grid = _programs(count, BLOCK // columns, MAX_PROGRAMS), 1, 1
    return Call(kernel, grid, [count, rows], [((count, width), dtype)])


def _tiling(layout: Sequence[Size], max_programs: int) -> tuple[dict[str, Any], Grid]:
    """The constants that `device.tiles` needs for this layout, and the grid."""
    outer, channels, inner = (size if isinstance(size, int) else None for size in layout)
    if inner == 1 and outer != 1:
        form, contiguous = "columns", channels
        tile_channels = _power_of_two(channels, 2, _MAX_TILE_CHANNELS)
    else:
        form, contiguous = "rows" if outer == 1 else "middle", inner
        members = None if outer is None or inner is None else outer * inner
        # Short channels share a tile, so that its threads are not left idle.
        tile_channels = 1 if channels == 1 else BLOCK // _power_of_two(members, _WARP_SIZE, BLOCK)
    across = _programs(channels, tile_channels, max_programs)
    along = _programs(layout[0] * layout[2], BLOCK // tile_channels, max_programs // across)
    align = math.gcd(contiguous or 1, _VALUES_PER_THREAD)
    constants = {"FORM": form, "ALIGN": align, "CHANNELS": tile_channels, "BLOCK": BLOCK}
    return constants, (1, across, along)


def _programs(count: Size, each: int, most: int) -> int:
    """How many programs to launch for `count` items, if a tile holds `each` of them."""
    needed = -(-count // each) if isinstance(count, int) else _GUESSED_PROGRAMS
    return max(1, min(needed, most))


def _power_of_two(size: int | None, least: int, most: int) -> int:
    """The first power of two that covers `size`, within bounds. None counts as a large size."""
    return most if size is None else min(max(1 << (size - 1).bit_length(), least), most)


def _kernel(path: str, **constants: Any) -> Kernel:
    module, name = path.split(".")
    return Kernel(module, name, tuple(constants.items()))
