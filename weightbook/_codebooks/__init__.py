"""Codebooks, in NumPy alone."""

from weightbook._codebooks.blockwise import (
    BLOCK_SIZE,
    Content,
    PackedIndices,
    dense,
    layout,
    unpacked,
)
from weightbook._codebooks.blockwise import decode as decode_block
from weightbook._codebooks.blockwise import slices as block_slices
from weightbook._codebooks.codebook import Codebook, Grouping, padded_positions, split_shape
from weightbook._codebooks.discovery import exact_codebook, find_codebook, padded
from weightbook._codebooks.kmeans import optimal_centroids
from weightbook._codebooks.packing import (
    MAX_CLUSTERS,
    index_bits,
    index_type,
    pack,
    pack_rows,
    packed_size,
    span,
    split_fields,
    unpack,
)
from weightbook._codebooks.weighted_kmeans import weighted as weighted_centroids

__all__ = [
    "BLOCK_SIZE",
    "MAX_CLUSTERS",
    "Codebook",
    "Content",
    "Grouping",
    "PackedIndices",
    "block_slices",
    "decode_block",
    "dense",
    "exact_codebook",
    "find_codebook",
    "index_bits",
    "index_type",
    "layout",
    "optimal_centroids",
    "pack",
    "pack_rows",
    "packed_size",
    "padded",
    "padded_positions",
    "span",
    "split_fields",
    "split_shape",
    "unpack",
    "unpacked",
    "weighted_centroids",
]
