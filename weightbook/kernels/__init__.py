"""Tensors in, tensors out: nearest centroid, gather and centroid gradient."""

from weightbook.kernels._gather import centroid_gradient, gather_centroids
from weightbook.kernels._nearest import nearest_centroid, snap_to_centroids

__all__ = ["centroid_gradient", "gather_centroids", "nearest_centroid", "snap_to_centroids"]
