"""Saves a Keras model as a packed file, and loads it. `_codebooks` has the bytes of that file."""
