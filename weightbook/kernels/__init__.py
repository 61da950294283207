"""The tensor functions behind clustered layers: nearest centroid, gathers and their gradients.

They run as Triton kernels on an NVIDIA GPU, and through XLA elsewhere. The public functions check
their arguments, and `_dispatch` then chooses between `_triton` and `_xla`.
"""

import importlib.util

from weightbook._codebooks import pack_rows
from weightbook.kernels._backend import set_backend

# The Triton kernels can be checked and timed on a machine that has no TensorFlow.
if importlib.util.find_spec("tensorflow"):
    from weightbook.kernels._centroids import (
        centroid_gradient,
        gather_centroids,
        nearest_centroid,
        snap_to_centroids,
    )
    from weightbook.kernels._embedding import embedding_gather, packed_embedding_gather

# isort: split
# Not public: for the packages above this one.
from weightbook.kernels._flags import portable as portable
from weightbook.kernels._flags import uncompiled as uncompiled
from weightbook.kernels._selfcheck.runner import SelfCheck as SelfCheck
from weightbook.kernels._selfcheck.timing import Benchmark as Benchmark

if importlib.util.find_spec("tensorflow"):
    from weightbook.kernels._codebook_tensors import Codebooks as Codebooks
    from weightbook.kernels._embedding import checked_gather as checked_gather
    from weightbook.kernels._index_words import from_words as from_words
    from weightbook.kernels._index_words import to_words as to_words
    from weightbook.kernels._index_words import word_count as word_count
    from weightbook.kernels._layout import index_dtype as index_dtype
    from weightbook.kernels._layout import shape_of as shape_of
    from weightbook.kernels._xla.grid import largest_magnitudes as largest_magnitudes
    from weightbook.kernels._xla.grid import nearest_integers as nearest_integers
    from weightbook.kernels._xla.grid import snap_to_grid as snap_to_grid
    from weightbook.kernels._xla.masks import masked as masked

__all__ = [
    "centroid_gradient",
    "embedding_gather",
    "gather_centroids",
    "nearest_centroid",
    "pack_rows",
    "packed_embedding_gather",
    "set_backend",
    "snap_to_centroids",
]
