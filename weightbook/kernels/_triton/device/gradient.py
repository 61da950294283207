"""The centroid gradient: the sum of a tensor's values over each cluster, from one pass over them.

If all threads added to the same sums, their order, and so the rounding, would differ from run to
run. Instead each program has its own part of `parts`, and adds to it in a fixed order. A value
touches no sum but its own cluster's, so an infinity or a NaN cannot spread.
"""

import triton
import triton.language as tl

from weightbook.kernels._triton.device import batches, shared_memory, tiles, warps
from weightbook.kernels._triton.device.parts import THREADS, add, clear
from weightbook.kernels._triton.device.tiles import start, stride


@triton.constexpr_function
def _sum_type(dtype: tl.dtype) -> tl.dtype:
    return tl.float32 if dtype.primitive_bitwidth < 32 else dtype


@triton.jit
def sum_on_chip(
    sizes: tl.tensor,
    gradient: tl.tensor,
    indices: tl.tensor,
    groups: tl.tensor,
    scales: tl.tensor,
    parts: tl.tensor,
    K: tl.constexpr,
    FORM: tl.constexpr,
    ALIGN: tl.constexpr,
    CHANNELS: tl.constexpr,
    BATCH: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
) -> None:
    """For up to 256 clusters, where each thread can have its own sum for every one.

    Shared memory holds a table with a row for each cluster and a column for each thread. A column
    is one bank of that memory, so the threads never wait for one another.

    `parts` is `[programs along z, channels, K]`, or with groups `[programs, groups, K]`.
    """
    DTYPE: tl.constexpr = _sum_type(gradient.dtype.element_ty)
    BYTES: tl.constexpr = DTYPE.primitive_bitwidth // 8
    BATCH_MEMBERS: tl.constexpr = BATCH * THREADS // CHANNELS
    # An extra row takes the values whose index is out of range, and is then ignored.
    table = shared_memory.allocate((K + 1) * THREADS * BYTES)
    column = table + tl.arange(0, THREADS) * BYTES
    layout = tiles.read_layout(sizes, FORM, ALIGN)
    channels, members, _ = layout
    if groups is None:
        part = parts + tl.program_id(2) * channels * K
    else:
        part_size = tl.load(sizes + 3) * K
        part = parts + (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * part_size
        clear(part, part_size)

    c = start(1, CHANNELS)
    while c < channels:
        m = start(2, BATCH_MEMBERS)
        batch = batches.load(gradient, indices, c, m, layout, FORM, ALIGN, CHANNELS, BATCH)
        for j in range(K):
            shared_memory.store(column + j * THREADS * BYTES, tl.zeros([THREADS], DTYPE))
        while m < members:
            # The next batch is on its way from memory while this one is added.
            values, clusters = batch
            m += stride(2, BATCH_MEMBERS)
            batch = batches.load(gradient, indices, c, m, layout, FORM, ALIGN, CHANNELS, BATCH)
            for i in tl.static_range(0, BATCH, IN_FLIGHT):
                _add_to_column(column, values, clusters, i, min(IN_FLIGHT, BATCH), K)

        tl.debug_barrier()  # The threads are about to read one another's columns.
        if groups is None:
            _store_channels(table, part + c * K, channels - c, DTYPE, K, FORM, CHANNELS)
        else:
            _add_to_groups(table, part, c, sizes, groups, scales, K, FORM, CHANNELS)
        tl.debug_barrier()
        c += stride(1, CHANNELS)


@triton.jit
def _add_to_column(
    column: tl.tensor,
    values: tl.tuple,
    clusters: tl.tuple,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Adds `COUNT` of a batch's values. It reads all their sums before it writes any."""
    DTYPE: tl.constexpr = _sum_type(values[0].dtype)
    ROW_BYTES: tl.constexpr = THREADS * DTYPE.primitive_bitwidth // 8
    addresses, stale, totals = (), (), ()  # type: (tuple, tuple, tuple)
    for i in tl.static_range(COUNT):
        # As an unsigned number, a negative index also comes out too large.
        row = tl.minimum(clusters[FIRST + i].to(tl.int32).to(tl.uint32), K).to(tl.int32)
        addresses += (column + row * ROW_BYTES,)
        stale += (shared_memory.load(addresses[i], DTYPE),)
    for i in tl.static_range(COUNT):
        total = stale[i]
        for earlier in tl.static_range(i):
            total = tl.where(addresses[earlier] == addresses[i], totals[earlier], total)
        totals += (total + values[FIRST + i].to(DTYPE),)
        shared_memory.store(addresses[i], totals[i])


@triton.jit
def _total(
    table: tl.tensor,
    channel: tl.tensor,
    cluster: tl.tensor,
    DTYPE: tl.constexpr,
    FORM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Adds up a cluster's sums, over the columns of one of the tile's channels."""
    BYTES: tl.constexpr = DTYPE.primitive_bitwidth // 8
    MEMBERS: tl.constexpr = THREADS // CHANNELS
    total = tl.zeros([THREADS], DTYPE)
    for i in tl.static_range(MEMBERS):
        member = (tl.arange(0, THREADS) + i) % MEMBERS  # Threads start in different banks.
        column = member * CHANNELS + channel if FORM == "columns" else channel * MEMBERS + member
        total += shared_memory.load(table + (cluster * THREADS + column) * BYTES, DTYPE)
    return total


@triton.jit
def _store_channels(
    table: tl.tensor,
    sums: tl.tensor,
    remaining_channels: tl.tensor,
    DTYPE: tl.constexpr,
    K: tl.constexpr,
    FORM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    for first in range(0, CHANNELS * K, THREADS):
        place = first + tl.arange(0, THREADS)
        channel = place // K
        total = _total(table, tl.minimum(channel, CHANNELS - 1), place % K, DTYPE, FORM, CHANNELS)
        tl.store(sums + place, total, (channel < CHANNELS) & (channel < remaining_channels))


@triton.jit
def _add_to_groups(
    table: tl.tensor,
    part: tl.tensor,
    first_channel: tl.tensor,
    sizes: tl.tensor,
    groups: tl.tensor,
    scales: tl.tensor,
    K: tl.constexpr,
    FORM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Goes channel by channel. A cluster always falls to one thread, which fixes the order."""
    channels = tl.load(sizes + 1)
    for own in tl.static_range(CHANNELS):
        channel = first_channel + own
        sums = part + tiles.codebook_of(channel, groups, sizes) * K
        scale = tl.load(scales + tl.minimum(channel, channels - 1)).to(tl.float32)
        for first in range(0, K, THREADS):
            cluster = first + tl.arange(0, THREADS)
            total = _total(table, own, tl.minimum(cluster, K), tl.float32, FORM, CHANNELS)
            # The sums are zero in a short codebook's padding, and past the last channel.
            add(sums + cluster, total * scale, (cluster < K) & (total != 0))


@triton.jit
def sum_in_memory(
    sizes: tl.tensor,
    gradient: tl.tensor,
    indices: tl.tensor,
    parts: tl.tensor,
    K: tl.constexpr,
    FORM: tl.constexpr,
    ALIGN: tl.constexpr,
    CHANNELS: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    """For more clusters. Values go straight to `parts`, which is `[programs along z, channels, K]`.

    With so many clusters, few threads need the same sum at once. Those that do take turns.
    """
    BATCH_MEMBERS: tl.constexpr = BATCH * THREADS // CHANNELS
    layout = tiles.read_layout(sizes, FORM, ALIGN)
    channels, members, _ = layout
    own = tiles.tile_channels(FORM, CHANNELS, THREADS)
    c = start(1, CHANNELS)
    while c < channels:
        sums = parts + (tl.program_id(2) * channels + c) * K
        clear(sums, tl.minimum(channels - c, CHANNELS) * K)
        m = start(2, BATCH_MEMBERS)
        while m < members:
            batch = batches.load(gradient, indices, c, m, layout, FORM, ALIGN, CHANNELS, BATCH)
            values, clusters = batch
            for i in tl.static_range(BATCH):
                cluster = clusters[i].to(tl.int32)
                # Zeros are skipped. They include all that is past the end of the tensor.
                wanted = (cluster >= 0) & (cluster < K) & (values[i] != 0)
                _add_in_turns(sums, own * K + cluster, values[i], wanted)
            m += stride(2, BATCH_MEMBERS)
        c += stride(1, CHANNELS)


@triton.jit
def _add_in_turns(sums: tl.tensor, place: tl.tensor, value: tl.tensor, wanted: tl.tensor) -> None:
    own_turn = tl.where(wanted, warps.earlier_copies(tl.where(wanted, place, -1)), -1)
    turn, last = 0, tl.max(own_turn)
    while turn <= last:
        add(sums + place, value.to(sums.dtype.element_ty), own_turn == turn)
        tl.debug_barrier()
        turn += 1
