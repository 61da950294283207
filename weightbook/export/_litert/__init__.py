"""LiteRT files.

converting.py runs TensorFlow's converter, whose result has float weights. For the packed encoding,
packing.py then replaces those: matching.py finds the codebook of each constant, and decoding.py
adds the operators that decode it. graph.py edits the flatbuffer for them.
"""
