"""Walks and copies a Keras model."""
