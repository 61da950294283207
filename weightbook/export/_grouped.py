"""The parts of a grouped codebook in a file, and the checks on them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from weightbook import _codebooks
from weightbook._codebooks import Codebook, Grouping, padded_positions
from weightbook.export import _manifest
from weightbook.export._manifest import require


def split_indices(codebook: Codebook) -> list[tuple[int, np.ndarray]]:
    """For each width, narrowest first, the `[outer, channels, inner]` indices that have it."""
    indices = codebook.indices.reshape(_codebooks.layout(codebook.indices.shape, codebook.axis))
    if codebook.grouping is None:
        return [(codebook.bits, indices)]
    return [(bits, indices.take(members, 1)) for bits, members in codebook.grouping.parts()]


def original_order(grouping: Grouping) -> np.ndarray:
    """Where each channel is, once the results of `split_indices` are joined."""
    return np.argsort(np.concatenate([members for _, members in grouping.parts()])).astype(np.int32)


def first_centroids(grouping: Grouping) -> np.ndarray:
    """Where each channel's codebook starts, among the centroids that are not padding."""
    return padded_positions(grouping.bits)[grouping.groups, 0].astype(np.int32)


def group_bits(entry: Mapping[str, Any]) -> tuple[int, ...]:
    bits = tuple(entry["bits"])
    valid = 1 <= len(bits) <= 256 and all(type(b) is int and 1 <= b <= 8 for b in bits)
    require(valid, f"{entry['key']} claims {bits[:9]} bits an index")
    return bits


def layout(entry: Mapping[str, Any]) -> tuple[int, int, int]:
    key, shape, dtype = _manifest.header(entry)
    axis = _manifest.axis(entry)
    require(axis and dtype == "float32" and math.prod(shape), f"{key} cannot have groups")
    return _codebooks.layout(shape, axis)


def grouping(
    entry: Mapping[str, Any], groups: np.ndarray, scales: np.ndarray, columns: np.ndarray | None
) -> Grouping:
    """Joins the parts of a grouping, if they fit each other and the entry."""
    (outer, channels, inner), bits = layout(entry), group_bits(entry)
    fits = groups.shape == scales.shape == (channels,) and groups.max() < len(bits)
    fits &= (groups.dtype, scales.dtype) == (np.uint8, np.float16)
    if columns is not None:
        fits &= (columns.shape, columns.dtype) == ((2, outer * inner), np.float32)
    require(fits, f"the groups or scales of {entry['key']} do not fit it")
    return Grouping(groups, bits, scales, columns)


def codebook(
    entry: Mapping[str, Any], centroids: np.ndarray, indices: np.ndarray, grouping: Grouping
) -> Codebook:
    key = entry["key"]
    require(centroids.shape == grouping.used().shape, f"the centroids of {key} do not fit it")
    largest = indices.reshape(layout(entry)).max((0, 2))
    within = (largest < 2 ** np.take(grouping.bits, grouping.groups)).all()
    require(within, f"an index of {key} is beyond its centroids")
    return Codebook(centroids.astype(np.float32), indices, _manifest.axis(entry), grouping)


def joined_indices(
    entry: Mapping[str, Any], grouping: Grouping, data: np.ndarray, as_bytes: bool
) -> np.ndarray:
    """Undoes `split_indices` and the packing of each part."""
    outer, _, inner = shape = layout(entry)
    indices = np.empty(shape, np.uint8)
    for bits, members in grouping.parts():
        count, bits = outer * len(members) * inner, 8 if as_bytes else bits
        indices[:, members] = _codebooks.unpack(data, bits, count).reshape(outer, -1, inner)
        data = data[_codebooks.packed_size(count, bits) :]
    return indices.reshape(entry["shape"])
