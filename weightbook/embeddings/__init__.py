"""Embedding tables that grow with their keys, restore into any number of shards, and ship small.

The subpackages build on one another in this order: `_table` with `_loops`, `_storage`,
`_training`, `_clustered`, `_layers`.
"""

from weightbook.embeddings._layers.clustered import ClusteredEmbedding
from weightbook.embeddings._layers.deltas import apply_delta, save_delta
from weightbook.embeddings._layers.dynamic import DynamicEmbedding
from weightbook.embeddings._layers.freezing import cluster_table
from weightbook.embeddings._layers.tfra_import import import_tfra
from weightbook.embeddings._layers.warm_starting import warm_start
from weightbook.embeddings._training.optimizer import DynamicEmbeddingOptimizer
from weightbook.embeddings._training.rowwise_adagrad import RowwiseAdagrad

__all__ = [
    "ClusteredEmbedding",
    "DynamicEmbedding",
    "DynamicEmbeddingOptimizer",
    "RowwiseAdagrad",
    "apply_delta",
    "cluster_table",
    "import_tfra",
    "save_delta",
    "warm_start",
]
