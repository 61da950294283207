"""One weight as the tensors of a packed file, and back. See docs/packed-format.md."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from weightbook import _codebooks
from weightbook._codebooks import Codebook, Grouping, padded_positions
from weightbook.export import _grouped, _manifest
from weightbook.export._manifest import require
from weightbook.export._rounding import Rounded

ENCODINGS = ("raw", "codebook", "codebook+deflate", "grouped", "grouped+deflate")
ROLES = ("values", "centroids", "scales", "indices", "groups", "channel_scales", "columns")


def encode_codebook(
    codebook: Codebook, centroids: Rounded, entropy_coding: bool
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The fields of the weight's entry in the manifest, and its tensors by role."""
    if codebook.grouping is not None:
        return _encode_grouped(codebook, codebook.grouping, centroids, entropy_coding)
    fields = {"encoding": "codebook", "bits": codebook.bits, "axis": codebook.axis}
    indices = _codebooks.pack(codebook.indices, codebook.bits)
    if entropy_coding:
        # Deflate's symbols are bytes, so it does best when no index straddles two.
        width = 2 ** math.ceil(math.log2(codebook.bits))
        aligned = indices if width == codebook.bits else _codebooks.pack(codebook.indices, width)
        if len(coded := _deflate(aligned)) < len(indices):
            fields |= {"encoding": "codebook+deflate", "bits": width}
            indices = coded
    tensors = {"centroids": centroids.numbers, "indices": indices}
    return fields, tensors | ({} if centroids.scales is None else {"scales": centroids.scales})


def _encode_grouped(
    codebook: Codebook, grouping: Grouping, centroids: Rounded, entropy_coding: bool
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    fields = {"encoding": "grouped", "bits": grouping.bits, "axis": codebook.axis}
    parts = _grouped.split_indices(codebook)
    indices = np.concatenate([_codebooks.pack(part, bits) for bits, part in parts])
    if entropy_coding:
        coded = _deflate(np.concatenate([part.ravel() for _, part in parts]))
        if len(coded) < len(indices):
            fields["encoding"], indices = "grouped+deflate", coded
    tensors = {
        "centroids": centroids.numbers[grouping.used()],
        "scales": centroids.scales,
        "indices": indices,
        "groups": _codebooks.pack(grouping.groups, _codebooks.index_bits(len(grouping.bits))),
        "channel_scales": grouping.scales,
        "columns": grouping.columns,
    }
    return fields, {role: tensor for role, tensor in tensors.items() if tensor is not None}


def decode(entry: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> _codebooks.Content:
    """Decodes a weight. Nothing is allocated for a size that the data has not borne out."""
    key, shape, dtype = _manifest.header(entry)
    if entry["encoding"] == "raw":
        values = tensors["values"]
        found = f"{values.dtype}{values.shape}"
        require(found == f"{dtype}{shape}", f"{key} claims to be {dtype}{shape}, and is {found}")
        return values

    if entry["encoding"].startswith("grouped"):
        return _decode_grouped(entry, tensors)

    bits = entry["bits"]
    require(type(bits) is int and 1 <= bits <= 16, f"{key} claims {bits} bits an index")
    data = _index_bytes(entry, tensors["indices"], _codebooks.packed_size(math.prod(shape), bits))
    centroids = _centroids(key, tensors["centroids"], tensors)
    return _manifest.codebook(entry, centroids, _codebooks.PackedIndices(data, bits, shape))


def _decode_grouped(entry: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> Codebook:
    key, bits = entry["key"], _grouped.group_bits(entry)
    outer, channels, inner = _grouped.layout(entry)
    width, groups, numbers = (
        _codebooks.index_bits(len(bits)),
        tensors["groups"],
        tensors["centroids"],
    )
    fits = (groups.dtype, groups.shape) == (np.uint8, (_codebooks.packed_size(channels, width),))
    require(fits, f"the groups of {key} do not fit it")
    require(numbers.shape == (sum(2**b for b in bits),), f"the centroids of {key} do not fit it")
    groups = _codebooks.unpack(groups, width, channels)
    grouping = _grouped.grouping(entry, groups, tensors["channel_scales"], tensors.get("columns"))

    as_bytes = entry["encoding"].endswith("+deflate")
    size = sum(
        _codebooks.packed_size(outer * len(members) * inner, 8 if as_bytes else b)
        for b, members in grouping.parts()
    )
    data = _index_bytes(entry, tensors["indices"], size)
    indices = _grouped.joined_indices(entry, grouping, data, as_bytes)
    centroids = _centroids(key, numbers[padded_positions(bits)], tensors)
    return _grouped.codebook(entry, centroids, indices, grouping)


def _index_bytes(entry: Mapping[str, Any], data: np.ndarray, size: int) -> np.ndarray:
    key, shape, _ = _manifest.header(entry)
    require(data.dtype == np.uint8 and data.ndim == 1, f"the indices of {key} are not bytes")
    coded = entry["encoding"].endswith("+deflate")
    found_size = sum(map(len, _inflate(data, size))) if coded else data.size
    require(found_size == size, f"{key} claims the shape {shape}, which its indices do not fill")
    return np.frombuffer(zlib.decompress(data.data, bufsize=size), np.uint8) if coded else data


def _centroids(key: str, numbers: np.ndarray, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    if numbers.dtype != np.int8:
        return numbers
    require(tensors["scales"].shape == numbers.shape[:-1], f"the scales of {key} do not fit it")
    return Rounded(numbers, tensors["scales"]).values()


def _deflate(data: np.ndarray) -> np.ndarray:
    streams = []
    for strategy in zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE:
        compressor = zlib.compressobj(9, zlib.DEFLATED, zlib.MAX_WBITS, 9, strategy)
        streams.append(compressor.compress(data.data) + compressor.flush())
    return np.frombuffer(min(streams, key=len), np.uint8)


def _inflate(data: np.ndarray, limit: int) -> Iterator[bytes]:
    """The stream's contents in small pieces, up to a little past `limit`."""
    decompressor, total = zlib.decompressobj(), 0
    for part in _codebooks.block_slices(data.size, item_size=32):
        piece = decompressor.decompress(data[part].data)
        yield piece
        if (total := total + len(piece)) > limit:
            return
