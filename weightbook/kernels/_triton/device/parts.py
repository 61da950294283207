"""Partial sums. Each program of the centroid gradient writes its own, and they are added last."""

import triton
import triton.language as tl

from weightbook.kernels._triton.device.tiles import start, stride

# A program of the centroid gradient is one warp.
THREADS = tl.constexpr(32)


@triton.jit
def clear(part: tl.tensor, count: tl.tensor) -> None:
    first = tl.zeros([], tl.int64)
    while first < count:
        place = first + tl.arange(0, THREADS)
        tl.store(part + place, 0, place < count)
        first += THREADS
    tl.debug_barrier()  # Other threads add to what this one has cleared.


@triton.jit
def add(pointers: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> None:
    """Adds to distinct sums in this program's own part.

    Nothing competes for them. The add is atomic only because a thread need not wait for that kind.
    """
    tl.atomic_add(pointers, values, wanted, sem="relaxed", scope="cta")


@triton.jit
def sum_parts(
    sizes: tl.tensor, parts: tl.tensor, sums: tl.tensor, PARTS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Sums a matrix over its first axis."""
    count, width = tl.load(sizes), tl.load(sizes + 1)
    first_column = start(0, COLUMNS)
    while first_column < width:
        column = first_column + tl.arange(0, COLUMNS)
        total = tl.zeros([PARTS, COLUMNS], parts.dtype.element_ty)
        first_part = tl.zeros([], tl.int64)
        while first_part < count:
            part = first_part + tl.arange(0, PARTS)[:, None]
            exists = (part < count) & (column[None, :] < width)
            total += tl.load(parts + part * width + column[None, :], exists, 0)
            first_part += PARTS
        tl.store(sums + column, tl.sum(total, 0), column < width)
        first_column += stride(0, COLUMNS)
