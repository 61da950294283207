"""Codebooks, in NumPy alone. Start with spec.py, which says how a weight is stored and decoded."""

from weightbook._codebooks.blockwise import BLOCK_SIZE, PackedIndices
from weightbook._codebooks.blockwise import slices as block_slices
from weightbook._codebooks.codebook import (
    Codebook,
    Content,
    Grouping,
    decode_block,
    decode_blocks,
    dense,
    split_shape,
    unpacked,
)
from weightbook._codebooks.discovery import exact_codebook, find_codebook, padded
from weightbook._codebooks.graphs import GraphOps, decode_in_graph, index_fields
from weightbook._codebooks.kmeans import optimal_centroids
from weightbook._codebooks.ops import NUMPY, KernelOps, Ops
from weightbook._codebooks.packing import (
    MAX_CLUSTERS,
    Field,
    index_bits,
    index_type,
    pack,
    pack_rows,
    packed_size,
    span,
    split_fields,
    unpack,
)
from weightbook._codebooks.spec import (
    ArraySpec,
    Spec,
    apply_column_factors,
    channel_table,
    decode,
    layout,
    padded_positions,
    remove_column_factors,
)
from weightbook._codebooks.weighted_kmeans import weighted as weighted_centroids

__all__ = [
    "BLOCK_SIZE",
    "MAX_CLUSTERS",
    "NUMPY",
    "ArraySpec",
    "Codebook",
    "Content",
    "Field",
    "GraphOps",
    "Grouping",
    "KernelOps",
    "Ops",
    "PackedIndices",
    "Spec",
    "apply_column_factors",
    "block_slices",
    "channel_table",
    "decode",
    "decode_block",
    "decode_blocks",
    "decode_in_graph",
    "dense",
    "exact_codebook",
    "find_codebook",
    "index_bits",
    "index_fields",
    "index_type",
    "layout",
    "optimal_centroids",
    "pack",
    "pack_rows",
    "packed_size",
    "padded",
    "padded_positions",
    "remove_column_factors",
    "span",
    "split_fields",
    "split_shape",
    "unpack",
    "unpacked",
    "weighted_centroids",
]
