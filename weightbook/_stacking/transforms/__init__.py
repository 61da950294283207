"""Clustering as a weight transform."""
