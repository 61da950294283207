"""Looks up rows of a table. An id out of range reads nothing, and gives zeros.

A tile is `COLUMNS` columns of as many rows as fit in `BLOCK` values.
"""

import triton
import triton.language as tl

from weightbook.kernels._triton.device.tiles import start, stride


@triton.jit
def _rows(
    ids: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    table_rows: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple:
    """For each value of a tile: its row in the result and in the table, and whether each exists."""
    row = first + tl.arange(0, BLOCK) // COLUMNS
    exists = row < count
    source = tl.load(ids + row, exists, -1).to(tl.int64)
    return row, exists, source, (source >= 0) & (source < table_rows)


@triton.jit
def gather_rows(
    sizes: tl.tensor,
    table: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    count, table_rows = tl.load(sizes), tl.load(sizes + 1)
    first = start(0, BLOCK // COLUMNS)
    while first < count:
        row, exists, source, valid = _rows(ids, first, count, table_rows, COLUMNS, BLOCK)
        for first_column in range(0, WIDTH, COLUMNS):
            column = first_column + tl.arange(0, BLOCK) % COLUMNS
            value = tl.load(table + source * WIDTH + column, valid & (column < WIDTH), 0)
            tl.store(rows + row * WIDTH + column, value, exists & (column < WIDTH))
        first += stride(0, BLOCK // COLUMNS)


@triton.jit
def gather_packed_rows(
    sizes: tl.tensor,
    packed: tl.tensor,
    codebooks: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
    AXIS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Unpacks each row's indices, and writes their centroids.

    `SPAN` is the most bytes that one index touches. `AXIS` is 0 if each row has its own codebook,
    1 if each column has, and None if there is only one.
    """
    ROW_BYTES: tl.constexpr = (WIDTH * BITS + 7) // 8
    count, table_rows = tl.load(sizes), tl.load(sizes + 1)
    first = start(0, BLOCK // COLUMNS)
    while first < count:
        row, exists, source, valid = _rows(ids, first, count, table_rows, COLUMNS, BLOCK)
        for first_column in range(0, WIDTH, COLUMNS):
            column = first_column + tl.arange(0, BLOCK) % COLUMNS
            wanted = valid & (column < WIDTH)
            word = tl.zeros([BLOCK], tl.int32)
            for i in tl.static_range(SPAN):
                at = column * BITS // 8 + i
                byte = tl.load(packed + source * ROW_BYTES + at, wanted & (at < ROW_BYTES), 0)
                word |= byte.to(tl.int32) << (8 * i)
            index = (word >> (column * BITS % 8)) & ((1 << BITS) - 1)
            codebook = codebooks
            if AXIS == 0:
                codebook = codebooks + source * K
            elif AXIS == 1:
                codebook = codebooks + column.to(tl.int64) * K
            value = tl.load(codebook + index, wanted & (index < K), 0)
            tl.store(rows + row * WIDTH + column, value, exists & (column < WIDTH))
        first += stride(0, BLOCK // COLUMNS)
