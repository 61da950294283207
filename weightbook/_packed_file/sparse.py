"""Leaves the zeros of a pruned weight out of a packed file.

A deflated bit mask says where they were. Deflate gives each byte of it a Huffman code, which comes
close to the mask's entropy, and also gains from short patterns such as two zeros in each four.
"""

import math
import zlib
from collections.abc import Mapping

import numpy as np

from weightbook import _codebooks
from weightbook._base import packing
from weightbook._base.damage import require
from weightbook._codebooks import Codebook, Content
from weightbook._packed_file import coded, encoding, manifest
from weightbook._packed_file.manifest import Entry

Tensors = dict[str, np.ndarray]

_KINDS = "codebook", "grouped", "grid"
ENCODINGS = ("raw+sparse", *(f"{k}+sparse{end}" for k in _KINDS for end in ("", "+deflate")))

# A sparse weight is slower to read, so it must save this share of its bytes. It must also
# pay for the name, shape and checksum of one more tensor, which take about this many and two keys.
_LEAST_SHARE, _HEADER_BYTES = 0.03, 160


def without_zeros(
    entry: Entry, tensors: Tensors, content: Content, deflates: bool
) -> tuple[Entry, Tensors]:
    """A weight's entry and tensors in the sparse encoding, if that is smaller than as they are."""
    kind = entry["encoding"].removesuffix("+deflate")
    if kind == "coded" or not _codebooks.is_pruned(content):
        return entry, tensors
    fields, sparse = _encode(content, deflates)
    before = sum(tensors[role].nbytes for role in sparse if role in tensors)
    saving = before - sum(tensor.nbytes for tensor in sparse.values())
    if saving < _LEAST_SHARE * before + _HEADER_BYTES + 2 * len(entry["key"]):
        return entry, tensors
    return entry | fields | {"encoding": kind + fields["encoding"]}, tensors | sparse


def stored_bytes(content: Content) -> int:
    """What a weight's tensors take in a packed file, coded or without zeros where that applies."""
    if isinstance(content, Codebook) and content.spec.is_coded:
        return coded.encode_coded(content).nbytes
    if not _codebooks.is_pruned(content):
        return content.nbytes
    size = sum(tensor.nbytes for tensor in _encode(content, False)[1].values())
    if isinstance(content, Codebook):
        size += content.nbytes - content.spec.packed_arrays()["indices"].nbytes
    return min(size, content.nbytes)


def decode_weight(entry: Entry, tensors: Mapping[str, np.ndarray]) -> Content:
    """`encoding.decode_weight`, for a weight that may be sparse."""
    kind, is_sparse, rest = entry["encoding"].partition("+sparse")
    if not is_sparse:
        return encoding.decode_weight(entry, tensors)
    key, shape, dtype = manifest.key_shape_dtype(entry)
    axis, size = entry["mask_axis"], math.prod(shape)
    require(type(axis) is int and 0 <= axis < len(shape), f"{key} claims a mask along {axis}")
    data = encoding.checked_bytes(entry, "mask's bits", tensors["mask"], -(-size // 8), True)
    moved = np.unpackbits(data, count=size, bitorder="little").view(bool)
    mask = np.moveaxis(moved.reshape(*shape[:axis], *shape[axis + 1 :], shape[axis]), -1, axis)
    count, plain = int(mask.sum()), entry | {"encoding": kind}
    if kind == "raw":
        others = encoding.decode_weight(plain | {"shape": [count]}, tensors)
        values = np.zeros(shape, dtype)
        values[mask] = others
        return values
    zero, width = entry["zero_index"], entry["width"]
    fits = type(width) is type(zero) is int and 1 <= width <= 16 and 0 <= zero < 2**width
    require(fits, f"{key} claims the width {width}")
    size = packing.packed_size(count, width)
    data = encoding.checked_bytes(entry, "indices", tensors["indices"], size, bool(rest))
    indices = np.full(shape, zero, packing.index_type(2**width))
    indices[mask] = packing.unpack(data, width, count)
    return encoding.decode_weight(plain, tensors, indices)


def _encode(content: Content, deflates: bool) -> tuple[Entry, Tensors]:
    """The fields to add, with the end of the encoding's name, and the tensors that differ."""
    fields: Entry = {"encoding": "+sparse"}
    if not isinstance(content, Codebook):
        mask = content != 0
        tensors = {"values": content[mask]}
    else:
        zero = int(np.bincount(content.indices.ravel()).argmax())
        others = content.indices[mask := content.indices != zero]
        fields |= {"zero_index": zero, "width": content.bits}
        tensors = {"indices": packing.pack(others, content.bits)}
        width = 2 ** math.ceil(math.log2(content.bits))  # So that no index straddles two bytes.
        deflated = encoding.deflate(packing.pack(others, width)) if deflates else None
        if deflated is not None and deflated.size < tensors["indices"].size:
            fields |= {"encoding": "+sparse+deflate", "width": width}
            tensors = {"indices": deflated}
    # A pattern runs along a kernel's inputs or its outputs, which are its last two axes.
    streams = {axis: _deflated(mask, axis) for axis in range(mask.ndim)[-2:]}
    axis = min(streams, key=lambda axis: streams[axis].size)
    return fields | {"mask_axis": axis}, tensors | {"mask": streams[axis]}


def _deflated(mask: np.ndarray, axis: int) -> np.ndarray:
    data = np.packbits(np.moveaxis(mask, axis, -1), bitorder="little")
    # Blocks repeat whole rows, which only a search for earlier strings finds.
    with_strings = np.frombuffer(zlib.compress(data.data), np.uint8)
    return min(encoding.deflate(data), with_strings, key=len)
