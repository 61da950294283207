"""Weight clustering for Keras 3 models on TensorFlow."""

from weightbook import clustering, export, kernels
from weightbook.clustering import cluster_weights, strip_clustering

__all__ = ["cluster_weights", "clustering", "export", "kernels", "strip_clustering"]
