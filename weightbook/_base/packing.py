"""Indices packed at their true width, in NumPy.

The bytes form one stream of bits, least significant first, and index i starts at bit `i * bits`.
"""

from typing import Any, NamedTuple

import numpy as np

MAX_CLUSTERS = 2**16  # An unpacked index is at most a uint16.

# Packing takes a temporary byte for each bit, so it is done for this many indices at a time. It is
# a multiple of 8, so that each block ends on a whole byte.
_BLOCK_SIZE = 2**16


def index_bits(number_of_clusters: int) -> int:
    """The fewest bits that hold an index into this many centroids, and at least 1."""
    return max(1, int(number_of_clusters - 1).bit_length())


def index_type(number_of_clusters: int) -> str:
    """The narrowest type that holds an index into this many centroids."""
    return "uint8" if number_of_clusters <= 256 else "uint16"


def span(bits: int) -> int:
    """The most bytes that one packed index can be spread over."""
    return max(-(-(i * bits % 8 + bits) // 8) for i in range(8))


def packed_size(count: int, bits: int) -> int:
    """The bytes that `count` indices take."""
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


def pack_rows(indices: Any, number_of_clusters: int) -> np.ndarray:
    """Packs a matrix of indices for `packed_embedding_gather`.

    An index takes the fewest bits that count `number_of_clusters`, least significant first.

    >>> wb.kernels.pack_rows([[1, 2, 3], [0, 0, 1]], number_of_clusters=4).tolist()
    [[57], [16]]

    Returns:
        uint8, of shape `[rows, ceil(width * bits / 8)]`. Each row starts on a byte.
    """
    if not 1 <= number_of_clusters <= MAX_CLUSTERS:
        raise ValueError(
            f"number_of_clusters must be from 1 to {MAX_CLUSTERS}; got {number_of_clusters}."
        )
    indices = np.asarray(indices)
    if indices.ndim != 2 or indices.dtype.kind not in "iu":
        raise ValueError(
            f"indices must be a matrix of integers; got {indices.dtype} of shape {indices.shape}."
        )
    if indices.size and not 0 <= indices.min() <= indices.max() < number_of_clusters:
        raise ValueError(
            f"indices must be from 0 to {number_of_clusters - 1}; got {indices.min()} to "
            f"{indices.max()}. Pass the length of their codebook as number_of_clusters."
        )
    bits, (rows, width) = index_bits(number_of_clusters), indices.shape
    spare = -width % 8
    whole = pack(np.pad(indices, [(0, 0), (0, spare)]) if spare else indices, bits)
    whole = whole.reshape(rows, (width + spare) * bits // 8)
    return np.ascontiguousarray(whole[:, : packed_size(width, bits)])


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


class Field(NamedTuple):
    """`(index >> shift) % 2**width` for each of some indices, packed into bytes."""

    shift: int
    width: int
    packed: np.ndarray


def split_fields(indices: np.ndarray, bits: int) -> list[Field]:
    """Packs indices as fields of 8, 4, 2 or 1 bits. An index of 7 bits is stored as 4 + 2 + 1.

    No field straddles a byte, so a runtime with few integer operators can unpack them.
    """
    fields, shift = [], 0
    while shift < bits:
        width = max(w for w in (1, 2, 4, 8) if w <= bits - shift)
        fields.append(Field(shift, width, pack(indices >> shift, width)))
        shift += width
    return fields
