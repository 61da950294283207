"""The Keras layers: `DynamicEmbedding`, and the frozen `ClusteredEmbedding`."""
