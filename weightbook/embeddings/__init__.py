"""Embedding tables that grow with their keys, restore into any shard count, and ship clustered."""

from weightbook.embeddings import _checkpoint
from weightbook.embeddings._clustered import ClusteredEmbedding, cluster_table
from weightbook.embeddings._layer import DynamicEmbedding
from weightbook.embeddings._optimizer import DynamicEmbeddingOptimizer
from weightbook.embeddings._tfra import import_tfra

__all__ = [
    "ClusteredEmbedding",
    "DynamicEmbedding",
    "DynamicEmbeddingOptimizer",
    "cluster_table",
    "import_tfra",
]

_checkpoint.register()
