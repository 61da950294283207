"""Replaces each index by its centroid. An index out of range gives zero."""

import triton
import triton.language as tl

from weightbook.kernels._triton.device import shared_memory, tables, tiles
from weightbook.kernels._triton.device.tiles import start, stride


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
    STAGED: tl.constexpr,
) -> None:
    BYTES: tl.constexpr = tables.word_bytes(codebooks.dtype.element_ty)
    layout = tiles.read_layout(sizes, FORM, ALIGN)
    channels, members, _ = layout
    own = tiles.tile_channels(FORM, CHANNELS, BLOCK)
    if STAGED:
        memory = shared_memory.allocate(K * CHANNELS * BYTES)
    c = start(1, CHANNELS)
    while c < channels:
        if STAGED:
            tl.debug_barrier()  # Other threads may still be reading the last table.
            source = tiles.codebook_of(c + tables.rows_to_stage(CHANNELS, BLOCK), None, sizes)
            tables.stage(codebooks, source, memory, K, CHANNELS, BLOCK)
            centroids = tables.staged_rows(memory, own, BYTES, CHANNELS)
        else:
            centroids = codebooks + tiles.codebook_of(c + own, None, sizes) * K
        m = start(2, BLOCK // CHANNELS)
        while m < members:
            offsets, exists = tiles.tile(c, m, layout, FORM, CHANNELS, BLOCK)
            index = tl.load(indices + offsets, exists).to(tl.int64)
            valid = (index >= 0) & (index < K)
            entry = tl.where(valid, index, 0).to(tl.int32)
            value = tables.read(centroids, entry, codebooks, CHANNELS)
            tl.store(values + offsets, tl.where(valid, value, tl.zeros_like(value)), exists)
            m += stride(2, BLOCK // CHANNELS)
        c += stride(1, CHANNELS)
