"""Codebooks, in NumPy alone. Start with spec.py, which says how a weight is stored and decoded."""

from weightbook._codebooks.blockwise import BLOCK_SIZE
from weightbook._codebooks.blockwise import slices as block_slices
from weightbook._codebooks.codebook import (
    Codebook,
    Content,
    Grid,
    Grouping,
    decode_blocks,
    dense,
    unpacked,
)
from weightbook._codebooks.discovery import (
    exact_codebook,
    find_codebook,
    is_pruned,
    padded,
    shares_values,
    sparsity,
)
from weightbook._codebooks.graphs import GraphOps, decode_in_graph, index_fields
from weightbook._codebooks.grids import (
    GRID_BITS,
    MIN_GRID_SCALE,
    channels_first,
    coded_spec,
    nearest_on_grid,
)
from weightbook._codebooks.kmeans import optimal_centroids
from weightbook._codebooks.ops import NUMPY, Ops
from weightbook._codebooks.packed_file.coded import coded_bytes, encode_coded
from weightbook._codebooks.packed_file.encoding import encode_codebook, packed_fields
from weightbook._codebooks.packed_file.entropy import mean_bits as mean_coded_bits
from weightbook._codebooks.packed_file.manifest import (
    KINDS,
    Entry,
    StoredWeight,
    check_version,
    checked_codebook,
    key_shape_dtype,
    new_entry,
    read_scheme,
    read_spec,
    reporting_damage,
    require,
    scheme_fields,
    spec_fields,
)
from weightbook._codebooks.packed_file.reader import PackedReader, open_packed, read_packed
from weightbook._codebooks.packed_file.rounding import CODEBOOK_TYPES, Rounded, round_centroids
from weightbook._codebooks.packed_file.sparse import decode_weight, stored_bytes, without_zeros
from weightbook._codebooks.packed_file.writer import (
    Asset,
    PackedWriter,
    compression_bound,
    weight_bound,
)
from weightbook._codebooks.packing import (
    MAX_CLUSTERS,
    Field,
    index_bits,
    index_type,
    pack_rows,
    packed_size,
    span,
)
from weightbook._codebooks.scheme import Scheme, grid_scheme
from weightbook._codebooks.spec import (
    ArraySpec,
    Spec,
    apply_column_factors,
    channel_table,
    decode,
    layout,
    remove_column_factors,
)
from weightbook._codebooks.weighted_kmeans import weighted_centroids

__all__ = [
    "BLOCK_SIZE",
    "CODEBOOK_TYPES",
    "GRID_BITS",
    "KINDS",
    "MAX_CLUSTERS",
    "MIN_GRID_SCALE",
    "NUMPY",
    "ArraySpec",
    "Asset",
    "Codebook",
    "Content",
    "Entry",
    "Field",
    "GraphOps",
    "Grid",
    "Grouping",
    "Ops",
    "PackedReader",
    "PackedWriter",
    "Rounded",
    "Scheme",
    "Spec",
    "StoredWeight",
    "apply_column_factors",
    "block_slices",
    "channel_table",
    "channels_first",
    "check_version",
    "checked_codebook",
    "coded_bytes",
    "coded_spec",
    "compression_bound",
    "decode",
    "decode_blocks",
    "decode_in_graph",
    "decode_weight",
    "dense",
    "encode_codebook",
    "encode_coded",
    "exact_codebook",
    "find_codebook",
    "grid_scheme",
    "index_bits",
    "index_fields",
    "index_type",
    "is_pruned",
    "key_shape_dtype",
    "layout",
    "mean_coded_bits",
    "nearest_on_grid",
    "new_entry",
    "open_packed",
    "optimal_centroids",
    "pack_rows",
    "packed_fields",
    "packed_size",
    "padded",
    "read_packed",
    "read_scheme",
    "read_spec",
    "remove_column_factors",
    "reporting_damage",
    "require",
    "round_centroids",
    "scheme_fields",
    "shares_values",
    "span",
    "sparsity",
    "spec_fields",
    "stored_bytes",
    "unpacked",
    "weight_bound",
    "weighted_centroids",
    "without_zeros",
]
