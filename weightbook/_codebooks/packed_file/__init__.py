"""The bytes of a packed file, as docs/packed-format.md describes them. It needs no TensorFlow."""
