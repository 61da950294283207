"""The centroid gradient: the sum of a tensor's values over each cluster.

`sum_tiles` leaves one partial result for each program, and `sum_parts` adds those up.
"""

import triton
import triton.language as tl

from weightbook.kernels._triton.device.tiles import read_layout, start, stride, tile


@triton.jit
def sum_tiles(
    sizes: tl.tensor,
    gradient: tl.tensor,
    indices: tl.tensor,
    parts: tl.tensor,
    K: tl.constexpr,
    CLUSTERS: tl.constexpr,
    FORM: tl.constexpr,
    ALIGN: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums this program's tiles for each of `CLUSTERS` clusters, which the grid's x chooses.

    The sums stay in registers. Atomic adds would make their order, and so their rounding,
    differ from run to run.
    """
    # In a row, the four values that a thread loads share a channel, and so one running sum.
    FOLD: tl.constexpr = 1 if FORM == "columns" else 4
    first_cluster = tl.program_id(0) * CLUSTERS
    channels, members, inner = read_layout(sizes, FORM, ALIGN)
    c = start(1, CHANNELS)
    while c < channels:
        sums = (tl.zeros([BLOCK // FOLD], parts.dtype.element_ty),) * CLUSTERS
        m = start(2, BLOCK // CHANNELS)
        while m < members:
            offsets, exists, _ = tile(c, m, channels, members, inner, FORM, CHANNELS, BLOCK)
            value = tl.load(gradient + offsets, exists, 0).to(parts.dtype.element_ty)
            cluster = tl.load(indices + offsets, exists).to(tl.int32) - first_cluster
            added = sums[:0]  # Triton's tuples cannot be changed, so build a new one.
            for j in tl.static_range(CLUSTERS):
                share = tl.where(cluster == j, value, 0)
                if FOLD > 1:
                    share = tl.sum(tl.reshape(share, [BLOCK // FOLD, FOLD]), 1)
                added += (sums[j] + share,)
            sums = added
            m += stride(2, BLOCK // CHANNELS)

        channel = c + tl.arange(0, CHANNELS)
        row = parts + (tl.program_id(2) * channels + channel) * K + first_cluster
        for j in tl.static_range(CLUSTERS):
            if FORM == "columns":
                total = tl.sum(tl.reshape(sums[j], [BLOCK // CHANNELS, CHANNELS]), 0)
            else:
                total = tl.sum(tl.reshape(sums[j], [CHANNELS, BLOCK // FOLD // CHANNELS]), 1)
            if first_cluster + j < K:
                tl.store(row + j, total, channel < channels)
        c += stride(1, CHANNELS)


@triton.jit
def sum_parts(
    sizes: tl.tensor, parts: tl.tensor, sums: tl.tensor, PARTS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Sums a matrix over its first axis, in tiles of `PARTS` rows and `COLUMNS` columns."""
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
