"""Embedding tables that grow with their keys, restore into any shard count, and ship clustered."""

from weightbook.embeddings import _checkpoint
from weightbook.embeddings._clustered import ClusteredEmbedding, cluster_table
from weightbook.embeddings._layer import DynamicEmbedding
from weightbook.embeddings._optimizer import DynamicEmbeddingOptimizer
from weightbook.embeddings._tfra import import_tfra

# isort: split
# Not public: for the packages above this one.
from weightbook.embeddings._reshard import reshard as reshard
from weightbook.embeddings._summary import of_checkpoint as tables_of_checkpoint  # noqa: F401
from weightbook.embeddings._summary import of_model as tables_of_model  # noqa: F401

__all__ = [
    "ClusteredEmbedding",
    "DynamicEmbedding",
    "DynamicEmbeddingOptimizer",
    "cluster_table",
    "import_tfra",
]

_checkpoint.register()
