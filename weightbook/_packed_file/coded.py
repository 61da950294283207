"""The one tensor in which a packed file keeps an entropy-coded weight.

It holds the stream of integers, and then a zlib stream with the scales and the coder's tables.
Separate tensors would each add to the file's header, which counts in a model of a few kilobytes.
"""

import math
import zlib
from typing import Any

import numpy as np

from weightbook import _codebooks
from weightbook._base.damage import require
from weightbook._codebooks import Codebook, Spec, layout
from weightbook._packed_file import entropy

# Zeros take no bits, so a few forged bytes could claim any shape. The tensor is padded to have a
# byte for this many values, and a reader refuses a shorter one.
_MAX_VALUES_PER_BYTE = 1024
# Below this size, the tables for many classes may take more room than they save.
_SMALL_SIZE = 2**16
_ZERO = np.uint8(128)  # The index of the integer 0.


def encode_coded(codebook: Codebook) -> np.ndarray:
    """The tensor, as bytes."""
    spec, arrays = codebook.spec, codebook.arrays
    integers = (_codebooks.channels_first(arrays["indices"], spec.axis) - _ZERO).view(np.int8)
    # Each byte of the floats gets a run of its own, as the low ones are mostly zero.
    floats = [arrays["grid_scales"].ravel(), *arrays["columns"]]
    planes = [plane for each in floats for plane in each.astype("<f4")[:, None].view(np.uint8).T]
    found = []
    for with_classes in (True, False) if spec.size < _SMALL_SIZE else (True,):
        tables = entropy.Tables.of(integers, with_classes)
        words = entropy.encode(integers, tables)
        rest = _deflate([tables.channel_classes, tables.column_classes, *planes, tables.levels])
        found.append(np.append(len(words), words).astype("<u4").tobytes() + rest)
    return np.frombuffer(min(found, key=len).ljust(_least_bytes(spec), b"\0"), np.uint8)


def decode_coded(key: str, spec: Spec, data: np.ndarray) -> dict[str, Any]:
    """The weight's arrays. The tensor has passed its checksum, but may have been forged."""
    is_enough = data.dtype == np.uint8 and data.ndim == 1 and data.size >= _least_bytes(spec)
    require(is_enough, f"{key} claims the shape {spec.shape}, which its integers do not fill")
    end = 4 + 4 * int.from_bytes(data[:4].tobytes(), "little")
    rest, inflater = data[end:].tobytes(), zlib.decompressobj()

    def read(count: int) -> np.ndarray:
        nonlocal rest
        found, rest = inflater.decompress(rest, count), inflater.unconsumed_tail
        require(len(found) == count, f"the scales and tables of {key} do not fit it")
        return np.frombuffer(found, np.uint8)

    outer, channels, inner = layout(spec.shape, spec.axis)
    classes = read(channels), read(outer * inner)
    require(max(c.max() for c in classes) <= entropy.MAX_CLASS, f"{key} has too many classes")
    scales, *columns = (
        read(4 * count).reshape(4, -1).T.copy().view("<f4").ravel()
        for count in (channels, outer * inner, outer * inner)
    )
    levels = read(entropy.table_count(*classes) * entropy.MAGNITUDES)
    tables = entropy.Tables(*classes, levels.reshape(-1, entropy.MAGNITUDES))
    integers = entropy.decode(np.frombuffer(data[4:end].tobytes(), "<u4"), tables)
    return {
        "indices": _codebooks.from_channels(integers.view(np.uint8) + _ZERO, spec.shape, spec.axis),
        "grid_scales": scales.reshape(spec.scales_shape),
        "columns": np.stack(columns),
    }


def coded_bytes(spec: Spec, bits: float) -> int:
    """The room that a weight gets at a mean of `bits`. At 0 that holds zeros, with equal scales."""
    overhead = 64 + (spec.channels + spec.size // spec.channels) // 32
    return overhead + max(_least_bytes(spec), math.ceil(spec.size * bits / 8))


def _least_bytes(spec: Spec) -> int:
    return spec.size // _MAX_VALUES_PER_BYTE


def _deflate(parts: list[np.ndarray]) -> bytes:
    """The shorter of two zlib streams: with one Huffman code, or with one for each part."""
    compressor = zlib.compressobj(9, strategy=zlib.Z_RLE)
    separate = [compressor.compress(p.tobytes()) + compressor.flush(zlib.Z_BLOCK) for p in parts]
    together = zlib.compress(b"".join(part.tobytes() for part in parts), 9)
    return min(b"".join(separate) + compressor.flush(), together, key=len)
