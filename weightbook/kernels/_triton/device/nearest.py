"""Nearest centroid: one kernel turns each codebook into a search tree, and one descends it."""

import triton
import triton.language as tl

from weightbook.kernels._triton.device import shared_memory, tables, tiles
from weightbook.kernels._triton.device.tiles import start, stride

INFINITY = tl.constexpr(float("inf"))
SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def _comparable(codebook: tl.tensor, index: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Centroids in float32, with infinity for NaN and past the end, and zero for a subnormal."""
    value = tl.load(codebook + tl.minimum(index, K - 1)).to(tl.float32)
    value = tl.where((index < K) & (value == value), value, INFINITY)
    return tl.where(tl.abs(value) < SMALLEST_NORMAL, 0.0, value)


@triton.jit
def _bound(lower: tl.tensor, upper: tl.tensor, tie_goes_up: tl.tensor) -> tl.tensor:
    """The largest float32 whose nearest centroid is `lower` and not `upper`.

    Subnormals count as zero. `_xla.boundaries` does the same, and the two must agree exactly.
    """
    midpoint = lower.to(tl.float64) / 2 + upper.to(tl.float64) / 2
    bound = midpoint.to(tl.float32)
    rounded = bound.to(tl.float64)
    too_high = (rounded > midpoint) | ((rounded == midpoint) & tie_goes_up)
    # Triton has no `nextafter`, so step down to the next float through its bits.
    bits = bound.to(tl.int32, bitcast=True)
    below = tl.where(bound > 0, bits - 1, (bits | -(2**31)) + 1)
    bits = tl.where(too_high & (tl.abs(bound) < INFINITY), below, bits)
    # A bound near zero must keep all the subnormals on one side. It becomes either the negative
    # number just below them, or the largest of them.
    magnitude = bits & (2**31 - 1)
    beside_zero = tl.where((bits < 0) & (magnitude > 0), 2**23 - 2**31, 2**23 - 1)
    return tl.where(magnitude < 2**23, beside_zero, bits).to(tl.float32, bitcast=True)


@triton.jit
def build_trees(
    sizes: tl.tensor,
    codebooks: tl.tensor,
    bounds: tl.tensor,
    leaves: tl.tensor,
    K: tl.constexpr,
    LEAVES: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    """Writes a binary search tree for each codebook.

    Its inner nodes are the `bounds` between the sorted centroids, and its `leaves` are their
    indices. The children of node n are 2n and 2n + 1, so the upper levels share a cache line.

    There is no sort. A program takes `OWN` centroids and compares them with all the others,
    `OTHERS` at a time. A centroid's place in sorted order is the number of those before it.
    """
    own = tl.program_id(0) * OWN + tl.arange(0, OWN)
    channel = start(1, 1)
    while channel < tl.load(sizes):
        codebook = codebooks + channel * K
        value = _comparable(codebook, own, K)
        # Each of these is kept for every column, as to combine the threads' values is slow.
        before = tl.zeros([OWN, OTHERS], tl.int32)
        copy = before + own[:, None]  # The lowest index of a centroid with this value.
        larger = tl.full([OWN, OTHERS], INFINITY, tl.float32)  # The next larger value,
        larger_at = before + LEAVES  # and its lowest index.
        for first in range(0, LEAVES, OTHERS):
            other = first + tl.arange(0, OTHERS)[None, :]
            other_value = _comparable(codebook, other, K)
            earlier_copy = (other_value == value[:, None]) & (other < own[:, None])
            before += ((other_value < value[:, None]) | earlier_copy).to(tl.int32)
            copy = tl.where(earlier_copy, tl.minimum(copy, other), copy)
            closer = (other_value > value[:, None]) & (other_value < larger)
            larger = tl.where(closer, other_value, larger)
            larger_at = tl.where(closer, other, larger_at)
        place, first_copy, following = tl.sum(before, 1), tl.min(copy, 1), tl.min(larger, 1)
        # A tie between two values goes to the one that has the lower index.
        first_following = tl.min(tl.where(larger == following[:, None], larger_at, LEAVES), 1)

        # Copies of a centroid share their bound, so that the search stops at the first of them.
        bound = _bound(value, following, first_following < first_copy)
        # The bound after a leaf belongs to the lowest node above both it and the next leaf. The
        # last leaf has no next, and writes to node 0, which the search never reads.
        after = place + 1
        node = tl.where(after < LEAVES, (LEAVES + after) // (2 * (after & -after)), 0)
        tl.store(bounds + channel * LEAVES + node, bound)
        tl.store(leaves + channel * LEAVES + place, tl.minimum(own, K - 1))
        channel += stride(1, 1)


@triton.jit
def snap(
    sizes: tl.tensor,
    values: tl.tensor,
    codebooks: tl.tensor,
    groups: tl.tensor,
    scales: tl.tensor,
    bounds: tl.tensor,
    leaves: tl.tensor,
    indices: tl.tensor,
    snapped: tl.tensor,
    K: tl.constexpr,
    LEVELS: tl.constexpr,
    FORM: tl.constexpr,
    ALIGN: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Writes each value's index and, unless `snapped` is None, its centroid.

    Unless `groups` and `scales` are None, it divides a value by its channel's scale, looks for that
    in the group's codebook, and multiplies the centroid by the scale.

    It stages `ROWS` codebooks: one for each channel of a tile or, if that is fewer, for each group.
    """
    LEAVES: tl.constexpr = 1 << LEVELS
    TABLE_BYTES: tl.constexpr = 4 * LEAVES * ROWS
    layout = tiles.read_layout(sizes, FORM, ALIGN)
    channels, members, _ = layout
    own = tiles.tile_channels(FORM, CHANNELS, BLOCK)
    if STAGED:
        memory = shared_memory.allocate(3 * TABLE_BYTES)
    c = start(1, CHANNELS)
    while c < channels:
        row = tiles.codebook_of(c + own, groups, sizes)
        if STAGED:
            source = tables.rows_to_stage(ROWS, BLOCK)
            if ROWS < CHANNELS:
                source, row = tl.minimum(source, tl.load(sizes + 3) - 1), row.to(tl.int32)
            else:
                source, row = tiles.codebook_of(c + source, groups, sizes), own
            tl.debug_barrier()  # Other threads may still be reading the last tables.
            tables.stage(bounds, source, memory, LEAVES, ROWS, BLOCK)
            tables.stage(leaves, source, memory + TABLE_BYTES, LEAVES, ROWS, BLOCK)
            tables.stage(codebooks, source, memory + 2 * TABLE_BYTES, K, ROWS, BLOCK)
            tree = tables.staged_rows(memory, row, 4, ROWS)
            ends, centroids = tree + TABLE_BYTES, tree + 2 * TABLE_BYTES
        else:
            tree, ends = bounds + row * LEAVES, leaves + row * LEAVES
            centroids = codebooks + row * K
        if scales is not None:
            scale = tl.load(scales + tl.minimum(c + own, channels - 1)).to(tl.float32)

        m = start(2, BLOCK // CHANNELS)
        while m < members:
            offsets, exists = tiles.tile(c, m, layout, FORM, CHANNELS, BLOCK)
            value = tl.load(values + offsets, exists).to(tl.float32)
            if scales is not None:
                value = tl.div_rn(value, scale)  # Rounded exactly, which `/` is not.
            node = tl.full([BLOCK], 1, tl.int32)
            for _level in tl.static_range(LEVELS):
                node = 2 * node + (value > tables.read(tree, node, bounds, ROWS)).to(tl.int32)
            # Below the last level, the nodes LEAVES and up stand for the leaves.
            index = tables.read(ends, node - LEAVES, leaves, ROWS)
            tl.store(indices + offsets, index, exists)
            if snapped is not None:
                centroid = tables.read(centroids, index.to(tl.int32), codebooks, ROWS)
                if scales is not None:
                    centroid = centroid * scale
                tl.store(snapped + offsets, centroid, exists)
            m += stride(2, BLOCK // CHANNELS)
        c += stride(1, CHANNELS)
