"""Replaces each index by its centroid. An index out of range gives zero."""

import triton
import triton.language as tl

from weightbook.kernels._triton.device.tiles import read_layout, start, stride, tile


@triton.jit
def gather_centroids(
    sizes: tl.tensor,
    indices: tl.tensor,
    codebooks: tl.tensor,
    values: tl.tensor,
    K: tl.constexpr,
    FORM: tl.constexpr,
    ALIGN: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channels, members, inner = read_layout(sizes, FORM, ALIGN)
    c = start(1, CHANNELS)
    while c < channels:
        m = start(2, BLOCK // CHANNELS)
        while m < members:
            offsets, exists, channel = tile(c, m, channels, members, inner, FORM, CHANNELS, BLOCK)
            index = tl.load(indices + offsets, exists).to(tl.int64)
            value = tl.load(codebooks + channel * K + index, (index >= 0) & (index < K), 0)
            tl.store(values + offsets, value, exists)
            m += stride(2, BLOCK // CHANNELS)
        c += stride(1, CHANNELS)
