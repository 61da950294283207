"""Lookups in a table that has a row for each codebook, from where it is or from shared memory.

Shared memory has 32 banks, and a lookup is slower if several threads of a warp need the same bank.
So a staged table is transposed. Where each thread has its own channels, it then has its own bank.
"""

import triton
import triton.language as tl

from weightbook.kernels._triton.device import shared_memory


@triton.constexpr_function
def word_bytes(dtype: tl.dtype) -> int:
    """The room that a staged entry of this type takes."""
    return max(4, dtype.primitive_bitwidth // 8)


@triton.constexpr_function
def _word_type(dtype: tl.dtype) -> tl.dtype:
    if dtype.primitive_bitwidth >= 32:
        return dtype
    return tl.float32 if dtype.is_floating() else tl.int32


@triton.jit
def _column(channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """A thread has four neighbouring channels. This puts those of neighbouring threads together."""
    return channel % 4 * (CHANNELS // 4) + channel // 4 if CHANNELS > 4 else channel


@triton.jit
def rows_to_stage(CHANNELS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """For each value of a tile, which staged row it helps to copy. A thread copies four entries."""
    return tl.arange(0, BLOCK) // 4 % CHANNELS


@triton.jit
def stage(
    table: tl.tensor,
    source: tl.tensor,
    memory: tl.tensor,
    LENGTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copies rows of `LENGTH` entries to shared memory: `source` for each of `rows_to_stage`."""
    BYTES: tl.constexpr = word_bytes(table.dtype.element_ty)
    tl.static_assert(BLOCK >= 4 * CHANNELS)
    column = _column(rows_to_stage(CHANNELS, BLOCK), CHANNELS)
    for first in range(0, (LENGTH + 3) // 4 * 4 * CHANNELS, BLOCK):
        # A thread with no entries left repeats the last.
        place = first + tl.arange(0, BLOCK)
        entry = tl.minimum(place // (4 * CHANNELS) * 4 + place % 4, LENGTH - 1)
        word = tl.load(table + source * LENGTH + entry).to(_word_type(table.dtype.element_ty))
        shared_memory.store(memory + (entry * CHANNELS + column) * BYTES, word)


@triton.jit
def staged_rows(
    memory: tl.tensor, channel: tl.tensor, BYTES: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tensor:
    """Waits for `stage`, and gives the address of the row for each of a tile's channels."""
    return shared_memory.publish(memory) + _column(channel, CHANNELS) * BYTES


@triton.jit
def read(row: tl.tensor, entry: tl.tensor, table: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """An entry of a row of `table`. `row` is a pointer into it, or else from `staged_rows`."""
    DTYPE: tl.constexpr = table.dtype.element_ty
    if row.dtype.is_ptr():
        value = tl.load(row + entry)
    else:
        address = row + entry * (CHANNELS * word_bytes(DTYPE))
        value = shared_memory.load(address, _word_type(DTYPE), PURE=True).to(DTYPE)
    return value
