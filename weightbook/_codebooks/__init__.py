"""Codebooks, in NumPy alone. Start with spec.py, which says how a weight is stored and decoded."""

from weightbook._codebooks import blockwise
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
from weightbook._codebooks.graphs import GraphOps, decode_in_graph, index_fields, indices_by_width
from weightbook._codebooks.ops import NUMPY, Ops
from weightbook._codebooks.scheme import CODED, GRID_BITS, MIN_GRID_SCALE, Scheme, grid_scheme
from weightbook._codebooks.spec import (
    FLOAT_TYPES,
    ArraySpec,
    Spec,
    channels_first,
    decode,
    from_channels,
    layout,
)
