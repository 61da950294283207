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

WARPS = 8
# Four values for each thread. Then loads and stores of every type share one layout in
# registers, and nothing passes through shared memory.
BLOCK = 4 * 32 * WARPS
# Enough to fill any card many times over. A program takes several tiles of a larger tensor.
MAX_PROGRAMS = 2**14
# Each program of a sum ends in a reduction across its threads, so fewer are better.
_MAX_SUMMING_PROGRAMS = 2**11
# For a size that is not known yet: about as many as a card runs at once.
_GUESSED_PROGRAMS = 2**10
# Appended to the sizes. If they were all equal, XLA would launch a kernel to fill their vector.
END_OF_SIZES = -1

# An integer, or a scalar tensor where the size is not known while tracing.
Size = Any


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
    grid: tuple[int, int, int]
    sizes: Sequence[Size]
    results: Sequence[tuple[Sequence[Size], str]]  # The shape and type of each.


class Launcher(Protocol):
    """Launches kernels on one framework's arrays."""

    def shape_of(self, array: Any) -> Sequence[Size]: ...
    def launch(self, call: Call, *operands: Any) -> Sequence[Any]: ...


def snap(launcher: Launcher, values: Any, codebooks: Any, gather: bool) -> Sequence[Any]:
    """The indices of the nearest centroids and, with `gather`, those centroids."""
    layout = launcher.shape_of(values)
    channels, k = layout[1], codebooks.shape[-1]
    levels, index_type = _codebooks.index_bits(k), _codebooks.index_type(k)
    leaves = 2**levels
    own = min(leaves, 64)
    kernel = _kernel("nearest.build_trees", K=k, LEAVES=leaves, OWN=own, OTHERS=min(leaves, 32))
    grid = leaves // own, _programs(channels, 1, MAX_PROGRAMS * own // leaves), 1
    results = [((channels, leaves), dtype) for dtype in ("float32", index_type)]
    trees = launcher.launch(Call(kernel, grid, [channels], results), codebooks)

    tiling, grid = _tiling(layout, MAX_PROGRAMS)
    absent = {} if gather else {"snapped": None}
    kernel = _kernel("nearest.snap", K=k, LEVELS=levels, **tiling, **absent)
    wanted = [(layout, index_type), (layout, codebooks.dtype.name)][: 1 + gather]
    return launcher.launch(Call(kernel, grid, layout, wanted), values, codebooks, *trees)


def gather_centroids(launcher: Launcher, indices: Any, codebooks: Any) -> Sequence[Any]:
    layout = launcher.shape_of(indices)
    tiling, grid = _tiling(layout, MAX_PROGRAMS)
    kernel = _kernel("gather.gather_centroids", K=codebooks.shape[-1], **tiling)
    return launcher.launch(
        Call(kernel, grid, layout, [(layout, codebooks.dtype.name)]), indices, codebooks
    )


def centroid_gradient(launcher: Launcher, gradient: Any, indices: Any, k: int) -> Sequence[Any]:
    """Sums in two stages, in an order that depends on the shape alone."""
    layout = launcher.shape_of(indices)
    channels, dtype = layout[1], gradient.dtype.name
    # Sixteen sums of 64 bits for each of a thread's values would crowd its registers.
    group = min(k, 8 if dtype.endswith("64") else 16)
    tiling, (_, across, count) = _tiling(layout, _MAX_SUMMING_PROGRAMS)
    kernel = _kernel("gather.sum_tiles", K=k, GROUP=group, **tiling)
    parts = (count, channels, k), "float32" if dtype.endswith("float16") else dtype
    grid = -(-k // group), across, count
    (summed,) = launcher.launch(Call(kernel, grid, layout, [parts]), gradient, indices)

    rows = 256 if count > 64 else 4
    kernel = _kernel("gather.sum_parts", PARTS=rows, COLUMNS=BLOCK // rows)
    grid = _programs(channels * k, BLOCK // rows, MAX_PROGRAMS), 1, 1
    return launcher.launch(
        Call(kernel, grid, [count, channels * k], [((channels, k), dtype)]), summed
    )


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


def _row_call(
    launcher: Launcher, name: str, table: Any, ids: Any, width: int, dtype: str, **constants: Any
) -> Call:
    count, rows = launcher.shape_of(ids)[0], launcher.shape_of(table)[0]
    columns = _power_of_two(width, 1, 128)
    kernel = _kernel(f"embedding.{name}", WIDTH=width, COLUMNS=columns, BLOCK=BLOCK, **constants)
    grid = _programs(count, BLOCK // columns, MAX_PROGRAMS), 1, 1
    return Call(kernel, grid, [count, rows], [((count, width), dtype)])


def _tiling(
    layout: Sequence[Size], max_programs: int
) -> tuple[dict[str, Any], tuple[int, int, int]]:
    """The constants that `device.tiles` needs for this layout, and the grid."""
    outer, channels, inner = (size if isinstance(size, int) else None for size in layout)
    if inner == 1 and outer != 1:
        # Few channels and many rows, so that a program's codebooks stay in its cache.
        form, run, together = "columns", channels, _power_of_two(channels, 2, 32)
    else:
        members = None if outer is None or inner is None else outer * inner
        form = "rows" if outer == 1 else "middle"
        run, together = inner, 1 if channels == 1 else BLOCK // _power_of_two(members, 32, BLOCK)
    across = _programs(channels, together, max_programs)
    along = _programs(layout[0] * layout[2], BLOCK // together, max_programs // across)
    align = math.gcd(run or 1, 4)
    return {"FORM": form, "ALIGN": align, "CHANNELS": together, "BLOCK": BLOCK}, (1, across, along)


def _programs(count: Size, each: int, most: int) -> int:
    """How many programs to launch for `count` items, if a tile holds `each` of them."""
    needed = -(-count // each) if isinstance(count, int) else _GUESSED_PROGRAMS
    return max(1, min(needed, most))


def _power_of_two(size: int | None, least: int, most: int) -> int:
    """The first power of two that covers `size`, within bounds."""
    return most if size is None else min(max(1 << (size - 1).bit_length(), least), most)


def _kernel(path: str, **constants: Any) -> Kernel:
    module, name = path.split(".")
    return Kernel(module, name, tuple(constants.items()))
