"""Measures a model: how sensitive its outputs are to each weight, and the size of its file."""
