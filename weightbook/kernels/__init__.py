"""Tensors in, tensors out: nearest centroid and gathers. Triton on a GPU, XLA elsewhere."""

import importlib.util

from weightbook._codebooks import pack_rows
from weightbook.kernels._backend import set_backend

# The Triton kernels can be checked and timed on a machine that has no TensorFlow.
if importlib.util.find_spec("tensorflow"):
    from weightbook.kernels._embedding import embedding_gather, packed_embedding_gather
    from weightbook.kernels._gather import centroid_gradient, gather_centroids
    from weightbook.kernels._nearest import nearest_centroid, snap_to_centroids

# isort: split
# Not public: for the packages above this one.
if importlib.util.find_spec("tensorflow"):
    from weightbook.kernels._compile import uncompiled as uncompiled
    from weightbook.kernels._door import BareVariable as BareVariable
    from weightbook.kernels._door import portable as portable
    from weightbook.kernels._embedding import checked_gather as checked_gather
    from weightbook.kernels._layout import Axis as Axis
    from weightbook.kernels._layout import index_dtype as index_dtype
    from weightbook.kernels._layout import shape_of as shape_of
    from weightbook.kernels._words import from_words as from_words
    from weightbook.kernels._words import to_words as to_words
    from weightbook.kernels._words import word_count as word_count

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
