"""The centroid gradient: the sum of a tensor's values over each cluster.

Atomic adds would be simplest, but their order, and so the rounding, differs from run to run.
Instead, each thread keeps its own sum for every cluster in shared memory, and adds its values to
those in a fixed order. That costs the same for any number of clusters, and a value touches no sum
but its own cluster's, so an infinity or a NaN cannot spread.

`sum_tiles` leaves one partial result for each program, and `sum_parts` adds those up.
"""

import triton
import triton.language as tl

from weightbook.kernels._triton.device import shared_memory
from weightbook.kernels._triton.device.tiles import read_layout, start, stride, tile

# A program of `sum_tiles` is one warp, and its tile has one value for each thread.
THREADS = tl.constexpr(32)


@triton.jit
def sum_tiles(
    sizes: tl.tensor,
    gradient: tl.tensor,
    indices: tl.tensor,
    parts: tl.tensor,
    K: tl.constexpr,
    CLUSTERS: tl.constexpr,
    FORM: tl.constexpr,
    CHANNELS: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    """Sums this program's tiles for each of `CLUSTERS` clusters, which the grid's x chooses.

    Shared memory holds a table with a row for each cluster and a column for each thread. A column
    is one bank of that memory, so the threads never wait for one another.
    """
    DTYPE: tl.constexpr = parts.dtype.element_ty
    BYTES: tl.constexpr = DTYPE.primitive_bitwidth // 8
    ROW_BYTES: tl.constexpr = THREADS * BYTES
    BATCH_MEMBERS: tl.constexpr = BATCH * THREADS // CHANNELS
    # An extra row takes the values that belong to none of these clusters, and is then ignored.
    table = shared_memory.allocate((CLUSTERS + 1) * ROW_BYTES)
    column = table + tl.arange(0, THREADS) * BYTES
    first_cluster = tl.program_id(0) * CLUSTERS
    layout = read_layout(sizes, FORM, 1)
    channels, members, _ = layout

    c = start(1, CHANNELS)
    while c < channels:
        m = start(2, BATCH_MEMBERS)
        batch = _load_batch(gradient, indices, c, m, layout, FORM, CHANNELS, BATCH)
        for j in range(CLUSTERS):
            shared_memory.store(column + j * ROW_BYTES, tl.zeros([THREADS], DTYPE))
        while m < members:
            # The next batch is on its way from memory while this one is added.
            values, clusters = batch
            m += stride(2, BATCH_MEMBERS)
            batch = _load_batch(gradient, indices, c, m, layout, FORM, CHANNELS, BATCH)
            for i in tl.static_range(BATCH):
                # As unsigned numbers, the clusters before the first also come out too large.
                row = (clusters[i].to(tl.int32) - first_cluster).to(tl.uint32)
                address = column + tl.minimum(row, CLUSTERS).to(tl.int32) * ROW_BYTES
                total = shared_memory.load(address, DTYPE) + values[i].to(DTYPE)
                shared_memory.store(address, total)

        tl.debug_barrier()  # The threads are about to read one another's columns.
        _store_part(table, parts, c, channels, K, CLUSTERS, FORM, CHANNELS)
        tl.debug_barrier()
        c += stride(1, CHANNELS)


@triton.jit
def _load_batch(
    gradient: tl.tensor,
    indices: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    layout: tl.tuple,
    FORM: tl.constexpr,
    CHANNELS: tl.constexpr,
    BATCH: tl.constexpr,
) -> tuple:
    """The values and the indices of `BATCH` tiles, from channel `c` and member `m` on."""
    MEMBERS: tl.constexpr = THREADS // CHANNELS
    channels, members, inner = layout
    values, clusters = (), ()  # type: (tuple, tuple)
    if FORM == "middle":
        for i in tl.static_range(BATCH):
            offsets, exists, _ = tile(
                c, m + i * MEMBERS, channels, members, inner, FORM, CHANNELS, THREADS
            )
            values += (tl.load(gradient + offsets, exists, 0),)
            clusters += (tl.load(indices + offsets, exists, 0),)
    else:  # The tiles are evenly spaced, which saves most of the 64-bit arithmetic.
        offsets, exists, _ = tile(c, m, channels, members, inner, FORM, CHANNELS, THREADS)
        lane = tl.arange(0, THREADS)
        member = m + (lane // CHANNELS if FORM == "columns" else lane % MEMBERS)
        remaining = tl.where(exists, tl.minimum(members - member, BATCH * MEMBERS), 0).to(tl.int32)
        step = MEMBERS * channels if FORM == "columns" else MEMBERS
        value_at, cluster_at = gradient + offsets, indices + offsets
        for i in tl.static_range(BATCH):
            values += (tl.load(value_at, i * MEMBERS < remaining, 0),)
            clusters += (tl.load(cluster_at, i * MEMBERS < remaining, 0),)
            value_at, cluster_at = value_at + step, cluster_at + step
    return values, clusters


@triton.jit
def _store_part(
    table: tl.tensor,
    parts: tl.tensor,
    first_channel: tl.tensor,
    channels: tl.tensor,
    K: tl.constexpr,
    CLUSTERS: tl.constexpr,
    FORM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Adds up the table's columns for each channel, and writes the sums to this program's part."""
    DTYPE: tl.constexpr = parts.dtype.element_ty
    BYTES: tl.constexpr = DTYPE.primitive_bitwidth // 8
    MEMBERS: tl.constexpr = THREADS // CHANNELS
    for first in range(0, CHANNELS * CLUSTERS, THREADS):
        result = first + tl.arange(0, THREADS)
        channel, row = tl.minimum(result // CLUSTERS, CHANNELS - 1), result % CLUSTERS
        total = tl.zeros([THREADS], DTYPE)
        for i in tl.static_range(MEMBERS):
            member = (result + i) % MEMBERS  # Neighbouring threads start in different banks.
            column = (
                member * CHANNELS + channel if FORM == "columns" else channel * MEMBERS + member
            )
            total += shared_memory.load(table + (row * THREADS + column) * BYTES, DTYPE)
        place, cluster = first_channel + channel, tl.program_id(0) * CLUSTERS + row
        exists = (result < CHANNELS * CLUSTERS) & (place < channels) & (cluster < K)
        tl.store(parts + (tl.program_id(2) * channels + place) * K + cluster, total, exists)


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
