"""Loads many tiles of a gradient and its indices at once, for a program that is a single warp."""

import triton
import triton.language as tl

from weightbook.kernels._triton.device import tiles
from weightbook.kernels._triton.device.parts import THREADS


@triton.jit
def load(
    gradient: tl.tensor,
    indices: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    layout: tl.tuple,
    FORM: tl.constexpr,
    ALIGN: tl.constexpr,
    CHANNELS: tl.constexpr,
    BATCH: tl.constexpr,
) -> tuple:
    """`BATCH` values for each thread, and their indices, from channel `c` and member `m` on.

    A thread's values are all in the channel that `tiles.tile_channels` gives it. Past the end of
    the tensor, values and indices are zero.
    """
    MEMBERS: tl.constexpr = THREADS // CHANNELS
    channels, members, inner = layout
    values, clusters = (), ()  # type: (tuple, tuple)
    if FORM == "middle":
        for i in tl.static_range(BATCH):
            offsets, exists = tiles.tile(c, m + i * MEMBERS, layout, FORM, CHANNELS, THREADS)
            values += (tl.load(gradient + offsets, exists, 0),)
            clusters += (tl.load(indices + offsets, exists, 0),)
    else:  # The tiles are evenly spaced, which saves most of the 64-bit arithmetic.
        channel = c + tiles.tile_channels(FORM, CHANNELS, THREADS)
        member = m + tiles.tile_members(FORM, CHANNELS, THREADS) * ALIGN
        remaining = tl.minimum(members - member, BATCH * MEMBERS)
        remaining = tl.where(channel < channels, tl.maximum(remaining, 0), 0).to(tl.int32)
        if FORM == "columns":
            offsets, step = member * channels + channel, MEMBERS * channels
        else:
            offsets, step = channel * inner + member, MEMBERS * ALIGN
        value_at, cluster_at = gradient + offsets, indices + offsets
        for i in tl.static_range(0, BATCH, ALIGN):
            values += _neighbours(value_at, remaining > i * MEMBERS, ALIGN)
            clusters += _neighbours(cluster_at, remaining > i * MEMBERS, ALIGN)
            value_at, cluster_at = value_at + step, cluster_at + step
    return values, clusters


@triton.jit
def _neighbours(pointers: tl.tensor, exists: tl.tensor, COUNT: tl.constexpr) -> tuple:
    """One or four values from each pointer on, by a single instruction."""
    if COUNT == 1:
        values = (tl.load(pointers, exists, 0),)  # type: tuple
    else:
        four = tl.load(pointers[:, None] + tl.arange(0, 4)[None, :], exists[:, None], 0)
        even, odd = tl.split(tl.reshape(four, [THREADS, 2, 2]))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        values = first, second, third, fourth
    return values
