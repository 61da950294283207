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
# Where each column is a channel, a narrow tile keeps its codebooks in the cache. Of 4 to 64, this
# was the fastest on an H200.
_MAX_TILE_CHANNELS = 16
# A wider row of an embedding table is read in several steps. 128 is what one warp loads at once.
_MAX_ROW_COLUMNS = _VALUES_PER_THREAD * _WARP_SIZE
# Enough to fill any GPU many times over, and below CUDA's limit of 65,535 along y and z. In a
# larger tensor, a program takes several tiles.
MAX_PROGRAMS = 2**14
# The clusters that a program sums. Their table is 32 KB, of the 48 KB of shared memory it may have.
_MAX_SUMMED_CLUSTERS = 256
# Each program of a sum writes a part, so there are no more than keep the memory busy. Both numbers
# were the fastest on an H200, which has room for only 792 programs with the largest table.
_MAX_SUMMING_PROGRAMS, _MAX_SUMMING_PROGRAMS_WITH_LARGE_TABLES = 1536, 768
# The values that each thread of a sum loads at once, to hide the memory's latency.
_MAX_BATCH = 32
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
    warps: int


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
    constants, grid = _tiling(layout)
    results = [(layout, _codebooks.index_type(k))]
    if gather:
        results.append((layout, codebooks.dtype.name))
    else:
        constants["snapped"] = None  # As a constant, it is no longer one of the kernel's pointers.
    kernel = _kernel("nearest.snap", K=k, LEVELS=_codebooks.index_bits(k), **constants)
    return launcher.launch(Call(kernel, grid, layout, results), values, codebooks, *trees)


def gather_centroids(launcher: Launcher, indices: Any, codebooks: Any) -> Sequence[Any]:
    layout = launcher.shape_of(indices)
    constants, grid = _tiling(layout)
    kernel = _kernel("gather.gather_centroids", K=codebooks.shape[-1], **constants)
    call = Call(kernel, grid, layout, [(layout, codebooks.dtype.name)])
    return launcher.launch(call, indices, codebooks)


def centroid_gradient(launcher: Launcher, gradient: Any, indices: Any, k: int) -> Sequence[Any]:
    """Sums in two stages, in an order that depends on the shape alone."""
    parts = _sum_tiles(launcher, gradient, indices, k)
    count, channels, dtype = parts.shape[0], launcher.shape_of(indices)[1], gradient.dtype.name
    # Many parts go with few channels, and few with many. So the tile is either tall or wide.
    rows = 256 if count > 64 else 4 if count > 4 else 1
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


def _sum_tiles(launcher: Launcher, gradient: Any, indices: Any, k: int) -> Any:
    """The first stage of the centroid gradient. It gives partial sums, `[parts, channels, k]`."""
    layout, dtype = launcher.shape_of(indices), gradient.dtype.name
    form, channels, members = _form(layout), _known(layout[1]), _known(layout[0] * layout[2])
    if form == "columns":
        tile_channels = _power_of_two(channels, 2, _WARP_SIZE)
    elif channels == 1:
        tile_channels = 1
    else:  # Short channels share a program, so that each thread has a full batch.
        threads = _power_of_two(members and members // _MAX_BATCH, 4, _WARP_SIZE)
        tile_channels = _WARP_SIZE // threads
    tile_members = _WARP_SIZE // tile_channels
    batch = _power_of_two(members and members // tile_members, 1, _MAX_BATCH)
    if form == "middle":  # Each of its offsets takes a 64-bit division, and many registers.
        batch = 4
    most_clusters = _MAX_SUMMED_CLUSTERS // 2 if dtype.endswith("64") else _MAX_SUMMED_CLUSTERS
    clusters = min(k, most_clusters)
    constants = {"CLUSTERS": clusters, "FORM": form, "CHANNELS": tile_channels, "BATCH": batch}
    kernel = _kernel("gradient.sum_tiles", warps=1, K=k, **constants)
    across = _programs(channels, tile_channels, MAX_PROGRAMS)
    is_large = clusters > most_clusters // 2
    most = _MAX_SUMMING_PROGRAMS_WITH_LARGE_TABLES if is_large else _MAX_SUMMING_PROGRAMS
    along = _programs(members, 2 * batch * tile_members, most // across)
    parts = (along, layout[1], k), "float32" if dtype.endswith("float16") else dtype
    call = Call(kernel, (-(-k // clusters), across, along), layout, [parts])
    return launcher.launch(call, gradient, indices)[0]


def _row_call(
    launcher: Launcher, name: str, table: Any, ids: Any, width: int, dtype: str, **constants: Any
) -> Call:
    """The call of a kernel in `device.embedding`, which writes one row for each id."""
    count, rows = launcher.shape_of(ids)[0], launcher.shape_of(table)[0]
    columns = _power_of_two(width, 1, _MAX_ROW_COLUMNS)
    kernel = _kernel(f"embedding.{name}", WIDTH=width, COLUMNS=columns, BLOCK=BLOCK, **constants)
    grid = _programs(count, BLOCK // columns, MAX_PROGRAMS), 1, 1
    return Call(kernel, grid, [count, rows], [((count, width), dtype)])


def _tiling(layout: Sequence[Size]) -> tuple[dict[str, Any], Grid]:
    """The constants that `device.tiles` needs for this layout, and the grid."""
    form, (outer, channels, inner) = _form(layout), map(_known, layout)
    if form == "columns":
        contiguous = channels
        tile_channels = _power_of_two(channels, 2, _MAX_TILE_CHANNELS)
    else:
        contiguous = inner
        members = None if outer is None or inner is None else outer * inner
        # Short channels share a tile, so that its threads are not left idle.
        tile_channels = 1 if channels == 1 else BLOCK // _power_of_two(members, _WARP_SIZE, BLOCK)
    across = _programs(channels, tile_channels, MAX_PROGRAMS)
    along = _programs(layout[0] * layout[2], BLOCK // tile_channels, MAX_PROGRAMS // across)
    align = math.gcd(contiguous or 1, _VALUES_PER_THREAD)
    constants = {"FORM": form, "ALIGN": align, "CHANNELS": tile_channels, "BLOCK": BLOCK}
    return constants, (1, across, along)


def _form(layout: Sequence[Size]) -> str:
    """How the channels lie in memory. `device.tiles` describes the three forms."""
    outer, _, inner = map(_known, layout)
    return "rows" if outer == 1 else "columns" if inner == 1 else "middle"


def _known(size: Size) -> int | None:
    return size if isinstance(size, int) else None


def _programs(count: Size, each: int, most: int) -> int:
    """How many programs to launch for `count` items, if a tile holds `each` of them."""
    needed = -(-count // each) if isinstance(count, int) else _GUESSED_PROGRAMS
    return max(1, min(needed, most))


def _power_of_two(size: int | None, least: int, most: int) -> int:
    """The first power of two that covers `size`, within bounds. None counts as a large size."""
    return most if size is None else min(max(1 << (size - 1).bit_length(), least), most)


def _kernel(path: str, warps: int = WARPS, **constants: Any) -> Kernel:
    module, name = path.split(".")
    return Kernel(module, name, tuple(constants.items()), warps)
