"""Chooses the bits and granularity of each weight, and fits codebooks to them."""
