"""Copies a model by following its attributes."""
