"""Rounds a model's activations to 8 bits.

sites.py gets at the tensors around a layer, placement.py chooses those that a converter will round,
and ranges.py learns their ranges and rounds them.
"""
