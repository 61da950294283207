"""Saves a Keras model as a packed file, and loads it. `_packed_file` has the file's bytes."""
