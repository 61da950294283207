"""The tensor functions behind clustered layers: nearest centroid, gathers and their gradients.

They run as Triton kernels on an NVIDIA GPU, and through XLA elsewhere. The public functions check
their arguments, and `_dispatch` then chooses between `_triton` and `_xla`.
"""

import importlib.util

from weightbook._base.packing import pack_rows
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
