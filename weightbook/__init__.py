"""Weight clustering for Keras 3 models on TensorFlow."""

import importlib.util

from weightbook import kernels

__all__ = [
    "cluster_weights",
    "clustering",
    "compare",
    "compress",
    "compression",
    "distill",
    "distribute",
    "embeddings",
    "export",
    "kernels",
    "strip_clustering",
]

if importlib.util.find_spec("tensorflow"):
    from weightbook import clustering, compression, distribute, embeddings, export
    from weightbook.clustering import cluster_weights, strip_clustering
    from weightbook.compression import compare, compress, distill
else:  # `weightbook kernels` runs without it.

    def __getattr__(name: str) -> None:
        if name in __all__:
            raise ImportError(f"weightbook.{name} needs TensorFlow. Run `pip install tensorflow`.")
        raise AttributeError(f"module 'weightbook' has no attribute {name!r}")
