"""Finds the layers and weights of a model, and tells what kind of weight each is."""
