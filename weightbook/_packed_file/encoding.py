"""Turns one weight into the tensors of a packed file, and back."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from weightbook._base import packing
from weightbook._base.damage import require
from weightbook._codebooks import (
    NUMPY,
    Codebook,
    Content,
    Spec,
    blockwise,
    indices_by_width,
    layout,
)
from weightbook._packed_file import coded, manifest
from weightbook._packed_file.manifest import Entry
from weightbook._packed_file.rounding import Rounded

ENCODINGS = ("raw", *manifest.KINDS, "codebook+deflate", "grouped+deflate", "grid+deflate")

# Deflate can expand its input about a thousandfold, so a piece of this size gives at most 4 MB.
_INFLATE_PIECE_BYTES = 2**12


def packed_fields(spec: Spec) -> Entry:
    """The fields of a codebook's entry in a packed file, with the indices' width if fixed."""
    if spec.is_coded:
        return manifest.spec_fields(spec)
    return {"encoding": None, "bits": spec.bits} | manifest.spec_fields(spec)


def encode_codebook(
    codebook: Codebook, centroids: Rounded, deflates: bool
) -> tuple[Entry, dict[str, np.ndarray]]:
    """The fields of the weight's entry, and its tensors by role."""
    spec, arrays = codebook.spec, codebook.arrays
    if spec.is_coded:
        return packed_fields(spec), {"coded": coded.encode_coded(codebook)}
    fields, parts = packed_fields(spec), list(indices_by_width(codebook))
    indices = _joined([packing.pack(part, bits) for bits, part in parts])
    if deflates:
        # Deflate's symbols are bytes, so it does best when no index straddles two.
        width = 8 if spec.group_bits else 2 ** math.ceil(math.log2(spec.bits))
        aligned = indices
        if any(bits != width for bits, _ in parts):
            aligned = _joined([packing.pack(part, width) for _, part in parts])
        if len(deflated := deflate(aligned)) < len(indices):
            indices = deflated
            fields["encoding"] += "+deflate"
            if not spec.group_bits:
                fields["bits"] = width

    tensors: dict[str, Any] = {}
    for role, array in spec.arrays().items():
        tensors[role] = packing.pack(arrays[role], array.bits) if array.bits else arrays[role]
    if "centroids" in arrays:
        tensors |= {"centroids": spec.from_table(centroids.numbers), "scales": centroids.scales}
    tensors["indices"] = indices
    return fields, {role: tensor for role, tensor in tensors.items() if tensor is not None}


def decode_weight(
    entry: Entry, tensors: Mapping[str, np.ndarray], indices: np.ndarray | None = None
) -> Content:
    """Checks and decodes a weight. It allocates no memory for sizes that are merely claimed.

    `indices` are those of a sparse weight, which have been decoded already.
    """
    key, shape, dtype = manifest.key_shape_dtype(entry)
    if entry["encoding"] == "raw":
        values = tensors["values"]
        found = f"{values.dtype}{values.shape}"
        require(found == f"{dtype}{shape}", f"{key} claims to be {dtype}{shape}, and is {found}")
        return values

    spec = manifest.read_spec(entry, {role: tensor.shape for role, tensor in tensors.items()})
    if spec.is_coded:
        return manifest.checked_codebook(key, spec, coded.decode_coded(key, spec, tensors["coded"]))
    arrays: dict[str, Any] = {}
    packed_arrays = spec.packed_arrays()
    for role, array in spec.arrays().items():
        if role == "indices":
            continue  # Their size depends on the other arrays.
        tensor, expected = tensors[role], packed_arrays[role]
        # `codebook_dtype` may have given the centroids another type.
        type_fits = role == "centroids" or tensor.dtype == expected.dtype
        fits = type_fits and tensor.shape == expected.shape
        require(fits, f"{key} claims the shape {shape}, which its {role} do not fit")
        arrays[role] = packing.unpack(tensor, array.bits, *array.shape) if array.bits else tensor
    if "centroids" in arrays and arrays["centroids"].dtype == np.int8:
        rounded = Rounded(spec.to_table(arrays["centroids"], NUMPY), tensors["scales"])
        require(tensors["scales"].shape == spec.table_shape[:-1], f"the scales of {key} do not fit")
        arrays["centroids"] = spec.from_table(rounded.values())
    spec = manifest.checked_group_sizes(key, spec, arrays)
    if indices is None:
        indices = _decode_indices(entry, spec, arrays, tensors["indices"])
    return manifest.checked_codebook(key, spec, arrays | {"indices": indices})


def _decode_indices(entry: Entry, spec: Spec, arrays: Mapping[str, Any], data: np.ndarray) -> Any:
    is_deflated = entry["encoding"].endswith("+deflate")
    if not spec.group_bits:
        bits = entry["bits"]
        require(type(bits) is int and 1 <= bits <= 16, f"{entry['key']} claims the width {bits}")
        data = checked_bytes(
            entry, "indices", data, packing.packed_size(spec.size, bits), is_deflated
        )
        return blockwise.PackedIndices(data, bits, spec.shape)

    # There is one stream for each width. Under deflate, each of their indices takes a byte.
    counts = spec.index_counts()
    widths = {bits: 8 if is_deflated else bits for bits in counts}
    sizes = {bits: packing.packed_size(count, widths[bits]) for bits, count in counts.items()}
    data = checked_bytes(entry, "indices", data, sum(sizes.values()), is_deflated)
    indices = np.empty(layout(spec.shape, spec.axis), np.uint8)
    for bits, channels in spec.channels_by_width(arrays).items():
        part = packing.unpack(data, widths[bits], counts[bits])
        indices[:, channels] = part.reshape(len(indices), len(channels), -1)
        data = data[sizes[bits] :]
    return indices.reshape(spec.shape)


def checked_bytes(
    entry: Entry, role: str, data: np.ndarray, size: int, is_deflated: bool
) -> np.ndarray:
    """A tensor's bytes, inflated if need be, once they are known to be `size` many."""
    key, shape, _ = manifest.key_shape_dtype(entry)
    require(data.dtype == np.uint8 and data.ndim == 1, f"the {role} of {key} are not bytes")
    found_size = sum(map(len, _inflate(data, size))) if is_deflated else data.size
    require(found_size == size, f"{key} claims the shape {shape}, which its {role} do not fill")
    return (
        np.frombuffer(zlib.decompress(data.data, bufsize=size), np.uint8) if is_deflated else data
    )


def _joined(streams: list[np.ndarray]) -> np.ndarray:
    return streams[0] if len(streams) == 1 else np.concatenate(streams)


def deflate(data: np.ndarray) -> np.ndarray:
    """The shorter of two encodings: Huffman codes alone, and with runs of equal bytes too."""
    streams = []
    for strategy in zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE:
        compressor = zlib.compressobj(level=9, memLevel=9, strategy=strategy)
        streams.append(compressor.compress(data.data) + compressor.flush())
    return np.frombuffer(min(streams, key=len), np.uint8)


def _inflate(data: np.ndarray, limit: int) -> Iterator[bytes]:
    """The stream's contents in small pieces, up to a little past `limit`."""
    decompressor, total = zlib.decompressobj(), 0
    for start in range(0, data.size, _INFLATE_PIECE_BYTES):
        piece = decompressor.decompress(data[start : start + _INFLATE_PIECE_BYTES].data)
        yield piece
        if (total := total + len(piece)) > limit:
            return
