"""Cuts a tensor into tiles, and shares them among programs.

A layout is `[outer, channels, inner]`. Each function gives the constants that `device.tiles` needs
for it, and the grid.
"""

import math
from collections.abc import Sequence
from typing import Any

from weightbook.kernels._triton import tile_sizes
from weightbook.kernels._triton.calls import Grid, Size

WARP_SIZE = 32
# The floats that a thread moves in one instruction.
VECTOR = 4
# The floats that the memory delivers at once. A narrower tile wastes the rest of them.
_SECTOR = 8
# For a size that is not known yet: about as many as a GPU runs at once.
_GUESSED_PROGRAMS = 2**10

Tiling = tuple[dict[str, Any], Grid]


def for_lookups(
    layout: Sequence[Size], k: int, codebook_bytes: int, groups: int | None = None
) -> Tiling:
    """For a kernel that looks each value up in tables that take `codebook_bytes` for a channel.

    `groups` is the number of codebooks, if the channels share them.
    """
    sizes, form = tile_sizes.current(), _form(layout)
    channels, members = _known(layout[1]), _members(layout)
    least_members = sizes.members_per_staged_centroid * k
    # The number of channels whose tables fit in shared memory, rounded down to a power of two.
    room = _power_of_two(sizes.staged_bytes // codebook_bytes + 1, 1, 2**30) // 2
    staged = members is not None and members >= least_members
    if form == "columns":
        if groups and groups <= room:  # All of them fit, however wide a tile is.
            room = sizes.staged_columns
        staged = staged and room >= _power_of_two(channels, 2, _SECTOR)
        widest = min(room, sizes.staged_columns) if staged else sizes.columns
        tile_channels = _power_of_two(channels, 2, widest)
    else:
        # Short channels share a tile, so that its threads are not left idle.
        width = sizes.block if channels == 1 else _power_of_two(members, WARP_SIZE, sizes.block)
        tile_channels = sizes.block // width
        staged = staged and room >= 1 and tile_channels == 1
    most, each = sizes.programs, sizes.block // tile_channels
    across = programs(channels, tile_channels, most)
    if staged:
        most, each = sizes.staged_programs, max(each, least_members)
    constants = {"FORM": form, "ALIGN": _alignment(layout), "CHANNELS": tile_channels}
    constants |= {"BLOCK": sizes.block, "STAGED": staged}
    return constants, (1, across, programs(members, each, most // across))


def for_sums(
    layout: Sequence[Size], k: int, groups: int | None, sum_size: float, large_table: bool
) -> Tiling:
    """For a kernel whose programs are single warps, and which each write partial sums.

    Args:
        layout: That of the gradient.
        k: The length of a codebook.
        groups: The number of codebooks, if the channels share them.
        sum_size: The size of a partial sum, over that of a value and its index.
        large_table: Whether the table of sums limits how many programs run at once.
    """
    sizes, form = tile_sizes.current(), _form(layout)
    channels, members = _known(layout[1]), _members(layout)
    most = sizes.summing_programs_with_large_tables if large_table else sizes.summing_programs
    # A partial sum is written and read. With this many values for each, that adds at most 40% to
    # the bytes that are moved.
    values_per_part = math.ceil(5 * k * sum_size)
    most_along = most if members is None else max(1, members // values_per_part)
    if groups and channels and members:
        most = max(1, min(most, channels * members // (groups * values_per_part)))

    if form == "columns":
        tile_channels = _power_of_two(channels, 2, WARP_SIZE)
        while (
            tile_channels > _SECTOR and programs(channels, tile_channels, most) * most_along < most
        ):
            tile_channels //= 2
    elif channels == 1:
        tile_channels = 1
    else:  # Short channels share a program, so that each thread has a full batch.
        tile_channels = WARP_SIZE // _power_of_two(members and members // sizes.batch, 4, WARP_SIZE)
    tile_members = WARP_SIZE // tile_channels
    batch = _power_of_two(members and members // tile_members, 1, sizes.batch)
    if form == "middle":  # Each of its offsets takes a 64-bit division, and many registers.
        batch = 4
    is_vector = form == "rows" and _alignment(layout) == VECTOR and batch >= VECTOR
    across = programs(channels, tile_channels, most if groups else sizes.programs)
    along = programs(members, 2 * batch * tile_members, min(most // across, most_along))
    constants = {"FORM": form, "ALIGN": VECTOR if is_vector else 1, "CHANNELS": tile_channels}
    return constants | {"BATCH": batch}, (1, across, along)


def for_rows(count: Size, width: int) -> Tiling:
    """For a kernel in `device.embedding`, which writes `count` rows."""
    sizes = tile_sizes.current()
    # A wider row than one warp loads at once is read in several steps.
    columns = _power_of_two(width, 1, VECTOR * WARP_SIZE)
    grid = programs(count, sizes.block // columns, sizes.programs), 1, 1
    return {"WIDTH": width, "COLUMNS": columns, "BLOCK": sizes.block}, grid


def programs(count: Size, each: int, most: int) -> int:
    """How many programs to launch for `count` items, if a tile holds `each` of them."""
    needed = -(-count // each) if isinstance(count, int) else _GUESSED_PROGRAMS
    return max(1, min(needed, most))


def _form(layout: Sequence[Size]) -> str:
    """How the channels lie in memory. `device.tiles` describes the three forms."""
    outer, _, inner = map(_known, layout)
    return "rows" if outer == 1 else "columns" if inner == 1 else "middle"


def _alignment(layout: Sequence[Size]) -> int:
    """How many neighbouring values are sure to be in the same row of memory."""
    contiguous = layout[1] if _form(layout) == "columns" else layout[2]
    return math.gcd(_known(contiguous) or 1, VECTOR)


def _members(layout: Sequence[Size]) -> int | None:
    outer, _, inner = map(_known, layout)
    return None if outer is None or inner is None else outer * inner


def _known(size: Size) -> int | None:
    return size if isinstance(size, int) else None


def _power_of_two(size: int | None, least: int, most: int) -> int:
    """The first power of two that covers `size`, within bounds. None counts as a large size."""
    return most if size is None else min(max(1 << (size - 1).bit_length(), least), most)
