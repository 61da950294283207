"""Embedding tables that grow with their keys, restore into any number of shards, and ship small.

The subpackages build on one another in this order: `_table`, `_storage`, `_training`, `_layers`.
"""

from weightbook.embeddings._layers.clustered import ClusteredEmbedding, cluster_table
from weightbook.embeddings._layers.dynamic import DynamicEmbedding
from weightbook.embeddings._layers.tfra_import import import_tfra
from weightbook.embeddings._storage.checkpoints import saver as _saver
from weightbook.embeddings._training.optimizer import DynamicEmbeddingOptimizer

# isort: split
# Not public: for the packages above this one.
from weightbook.embeddings._storage.checkpoints.resharding import reshard as reshard
from weightbook.embeddings._storage.summary import tables_of_checkpoint as tables_of_checkpoint
from weightbook.embeddings._storage.summary import tables_of_model as tables_of_model

__all__ = [
    "ClusteredEmbedding",
    "DynamicEmbedding",
    "DynamicEmbeddingOptimizer",
    "cluster_table",
    "import_tfra",
]

_saver.register()
