"""One weight as the tensors of a packed file, and back. See docs/packed-format.md."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from weightbook.clustering import Codebook
from weightbook.export import _blocks, _manifest, _read
from weightbook.export._manifest import require
from weightbook.export._rounding import Rounded
from weightbook.kernels import _bits

ENCODINGS = ("raw", "codebook", "codebook+deflate")
ROLES = ("values", "centroids", "scales", "indices")


def encode_codebook(
    codebook: Codebook, centroids: Rounded, entropy_coding: bool
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The fields of the weight's entry in the manifest, and its tensors by role."""
    fields = {"encoding": "codebook", "bits": codebook.bits, "axis": codebook.axis}
    indices = _bits.pack(codebook.indices, codebook.bits)
    if entropy_coding:
        # Deflate's symbols are bytes, so it does best when no index straddles two.
        width = 2 ** math.ceil(math.log2(codebook.bits))
        aligned = indices if width == codebook.bits else _bits.pack(codebook.indices, width)
        coded = min((_deflate(aligned, s) for s in (zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE)), key=len)
        if len(coded) < len(indices):
            fields |= {"encoding": "codebook+deflate", "bits": width}
            indices = np.frombuffer(coded, np.uint8)
    tensors = {"centroids": centroids.numbers, "indices": indices}
    return fields, tensors | ({} if centroids.scales is None else {"scales": centroids.scales})


def decode(entry: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> _read.Content:
    """Decodes a weight. Nothing is allocated for a size that the data has not borne out."""
    key, shape, dtype = _manifest.header(entry)
    if entry["encoding"] == "raw":
        values = tensors["values"]
        found = f"{values.dtype}{values.shape}"
        require(found == f"{dtype}{shape}", f"{key} claims to be {dtype}{shape}, and is {found}")
        return values

    bits, count, data = entry["bits"], math.prod(shape), tensors["indices"]
    require(type(bits) is int and 1 <= bits <= 16, f"{key} claims {bits} bits an index")
    require(data.dtype == np.uint8 and data.ndim == 1, f"the indices of {key} are not bytes")
    size, coded = _bits.packed_size(count, bits), entry["encoding"] == "codebook+deflate"
    found_size = sum(map(len, _inflate(data, size))) if coded else data.size
    require(found_size == size, f"{key} claims the shape {shape}, which its indices do not fill")
    if coded:
        data = np.frombuffer(zlib.decompress(data.data, bufsize=size), np.uint8)

    centroids = Rounded(tensors["centroids"])
    if centroids.numbers.dtype == np.int8:
        centroids = Rounded(centroids.numbers, scales := tensors["scales"])
        require(scales.shape == centroids.numbers.shape[:-1], f"the scales of {key} do not fit it")
    return _manifest.codebook(entry, centroids.values(), _blocks.PackedIndices(data, bits, shape))


def _deflate(data: np.ndarray, strategy: int) -> bytes:
    compressor = zlib.compressobj(9, zlib.DEFLATED, zlib.MAX_WBITS, 9, strategy)
    return compressor.compress(data.data) + compressor.flush()


def _inflate(data: np.ndarray, limit: int) -> Iterator[bytes]:
    """The stream's contents in small pieces, up to a little past `limit`."""
    decompressor, total = zlib.decompressobj(), 0
    for part in _blocks.slices(data.size, item_size=32):
        piece = decompressor.decompress(data[part].data)
        yield piece
        if (total := total + len(piece)) > limit:
            return
