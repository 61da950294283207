"""Builds a Keras 3 model that computes what a Keras 2 model did, without Keras 2.

Keras 3's own reader knows only .h5 files, refuses many configs, and gives others a new meaning.

archive.py, hdf5.py and saved_model.py each `load` one format. Each has building.py make the model
from its config, and then finds the weights in its own way.
"""
