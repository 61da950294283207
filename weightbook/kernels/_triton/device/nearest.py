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
        place = tl.zeros([OWN], tl.int32)
        first_copy = own  # The lowest index of a centroid with this value.
        following = tl.full([OWN], INFINITY, tl.float32)  # The next larger value.
        for first in range(0, LEAVES, OTHERS):
            other = first + tl.arange(0, OTHERS)[None, :]
            other_value = _comparable(codebook, other, K)
            equal = other_value == value[:, None]
            before = (other_value < value[:, None]) | (equal & (other < own[:, None]))
            place += tl.sum(before.to(tl.int32), 1)
            first_copy = tl.minimum(first_copy, tl.min(tl.where(equal, other, LEAVES), 1))
            larger = tl.where(other_value > value[:, None], other_value, INFINITY)
            following = tl.minimum(following, tl.min(larger, 1))

        # A tie between two values goes to the one that has the lower index.
        first_following = tl.full([OWN], LEAVES, tl.int32)
        for first in range(0, LEAVES, OTHERS):
            other = first + tl.arange(0, OTHERS)[None, :]
            equal = _comparable(codebook, other, K) == following[:, None]
            first_following = tl.minimum(first_following, tl.min(tl.where(equal, other, LEAVES), 1))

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
) -> None:
    """Writes each value's index and, unless `snapped` is None, its centroid.

    Unless `groups` and `scales` are None, it divides a value by its channel's scale, looks for that
    in the group's codebook, and multiplies the centroid by the scale.
    """
    LEAVES: tl.constexpr = 1 << LEVELS
    TABLE_BYTES: tl.constexpr = 4 * LEAVES * CHANNELS
    layout = tiles.read_layout(sizes, FORM, ALIGN)
    channels, members, _ = layout
    own = tiles.tile_channels(FORM, CHANNELS, BLOCK)
    if STAGED:
        memory = shared_memory.allocate(3 * TABLE_BYTES)
    c = start(1, CHANNELS)
    while c < channels:
        if STAGED:
            tl.debug_barrier()  # Other threads may still be reading the last tables.
            tables.stage(bounds, memory, c, groups, sizes, LEAVES, CHANNELS, BLOCK)
            tables.stage(leaves, memory + TABLE_BYTES, c, groups, sizes, LEAVES, CHANNELS, BLOCK)
            tables.stage(codebooks, memory + 2 * TABLE_BYTES, c, groups, sizes, K, CHANNELS, BLOCK)
            tree = tables.staged_rows(memory, own, 4, CHANNELS)
            ends, centroids = tree + TABLE_BYTES, tree + 2 * TABLE_BYTES
        else:
            row = tiles.codebook_of(c + own, groups, sizes)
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
                node = 2 * node + (value > tables.read(tree, node, bounds, CHANNELS)).to(tl.int32)
            # Below the last level, the nodes LEAVES and up stand for the leaves.
            index = tables.read(ends, node - LEAVES, leaves, CHANNELS)
            tl.store(indices + offsets, index, exists)
            if snapped is not None:
                centroid = tables.read(centroids, index.to(tl.int32), codebooks, CHANNELS)
                if scales is not None:
                    centroid = centroid * scale
                tl.store(snapped + offsets, centroid, exists)
            m += stride(2, BLOCK // CHANNELS)
        c += stride(1, CHANNELS)
