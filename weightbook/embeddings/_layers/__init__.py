"""The layers `DynamicEmbedding` and `ClusteredEmbedding`, and the public functions on them."""
