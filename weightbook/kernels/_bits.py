"""Indices packed at their true width, in NumPy.

Index i takes the bits from `i * bits` on of one stream, least significant first.
"""

import numpy as np

_BLOCK_SIZE = 2**16  # A multiple of 8, so that each block ends on a whole byte.


def packed_size(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def pack(indices: np.ndarray, bits: int) -> np.ndarray:
    """The bytes that hold `indices` in row-major order. Spare bits in the last are zero."""
    flat = indices.reshape(-1)
    packed = np.empty(packed_size(flat.size, bits), np.uint8)
    for start in range(0, flat.size, _BLOCK_SIZE):
        block = flat[start : start + _BLOCK_SIZE]
        planes = np.empty((block.size, bits), np.uint8)
        for bit in range(bits):
            planes[:, bit] = (block >> bit) & 1
        data = np.packbits(planes, bitorder="little")
        packed[start * bits // 8 :][: data.size] = data
    return packed


def unpack(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` indices, as uint8 up to 8 bits and uint16 above."""
    indices: np.ndarray = np.zeros(count, np.uint8 if bits <= 8 else np.uint16)
    for start in range(0, count, _BLOCK_SIZE):
        block = indices[start : start + _BLOCK_SIZE]
        data = packed[start * bits // 8 :][: packed_size(block.size, bits)]
        planes = np.unpackbits(data, count=block.size * bits, bitorder="little").reshape(-1, bits)
        for bit in range(bits):
            block |= planes[:, bit].astype(block.dtype) << bit
    return indices


def split_fields(indices: np.ndarray, bits: int) -> list[tuple[int, int, np.ndarray]]:
    """Packs indices as fields that never straddle a byte, for runtimes with few integer ops.

    Returns:
        `(shift, width, packed)` for each field, which is `(index >> shift) % 2**width`.
        The widths are 8, 4, 2 or 1, and add up to `bits`.
    """
    fields, shift = [], 0
    while shift < bits:
        width = max(w for w in (1, 2, 4, 8) if w <= bits - shift)
        fields.append((shift, width, pack(indices >> shift, width)))
        shift += width
    return fields
