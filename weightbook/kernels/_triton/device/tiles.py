"""How a program finds its values in a tensor of layout `[outer, channels, inner]`.

We call a channel's values its members. A tile is a vector of `BLOCK` values: some members from each
of `CHANNELS` channels. Its order follows the order in memory, which depends on the `FORM`:

- "rows": `outer` is 1, so each channel is one row. A single codebook is the case of one row.
- "columns": `inner` is 1, so each channel is one column.
- "middle": any other layout.

The grid's y axis runs along the channels, and its z axis along the members. A program loops over
both, since the grid may be fixed before the sizes are known.

Sizes and offsets are 64-bit, so a tensor may have more than 2**31 values. The loops use `while`
because Triton 3.6's interpreter cannot give `range` a tensor under a current NumPy.
"""

import triton
import triton.language as tl


@triton.jit
def read_layout(sizes: tl.tensor, FORM: tl.constexpr, ALIGN: tl.constexpr) -> tuple:
    """The number of channels, the number of members in each, and `inner`."""
    outer, channels, inner = tl.load(sizes), tl.load(sizes + 1), tl.load(sizes + 2)
    # The size is a multiple of ALIGN already. Proving it lets the compiler use vector loads.
    if FORM == "columns":
        channels = channels // ALIGN * ALIGN
    else:
        inner = inner // ALIGN * ALIGN
    return channels, outer * inner, inner


@triton.jit
def start(AXIS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Where this program's first tile begins, along an axis of the grid."""
    return tl.program_id(AXIS).to(tl.int64) * SIZE


@triton.jit
def stride(AXIS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """The distance from one of this program's tiles to its next."""
    return tl.num_programs(AXIS).to(tl.int64) * SIZE


@triton.jit
def tile_channels(FORM: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """For each value of a tile, which of the tile's channels it belongs to."""
    lane = tl.arange(0, BLOCK)
    return lane % CHANNELS if FORM == "columns" else lane // (BLOCK // CHANNELS)


@triton.jit
def tile_members(FORM: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """For each value of a tile, its place among that channel's members in the tile."""
    lane = tl.arange(0, BLOCK)
    return lane // CHANNELS if FORM == "columns" else lane % (BLOCK // CHANNELS)


@triton.jit
def codebook_of(channel: tl.tensor, groups: tl.tensor, sizes: tl.tensor) -> tl.tensor:
    """Which codebook a channel uses. It is in range even if the channel or its group is not."""
    codebook = tl.minimum(channel, tl.load(sizes + 1) - 1)
    if groups is not None:
        codebook = tl.minimum(tl.maximum(tl.load(groups + codebook), 0), tl.load(sizes + 3) - 1)
    return codebook


@triton.jit
def tile(
    first_channel: tl.tensor,
    first_member: tl.tensor,
    layout: tl.tuple,
    FORM: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple:
    """For each value of a tile: its offset, and whether it exists."""
    channels, members, inner = layout
    channel = first_channel + tile_channels(FORM, CHANNELS, BLOCK)
    member = first_member + tile_members(FORM, CHANNELS, BLOCK)
    if FORM == "columns":
        offsets = member * channels + channel
    elif FORM == "rows":
        offsets = channel * inner + member
    else:
        offsets = (member // inner * channels + channel) * inner + member % inner
    return offsets, (channel < channels) & (member < members)
