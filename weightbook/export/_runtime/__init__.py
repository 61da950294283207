"""What the exporters for LiteRT and ONNX share.

source.py traces the model for a converter, and grids.py recognizes its integer weights in what
comes back. checking.py then runs the file on the inputs from samples.py, and if it is wrong,
blame.py finds where.
"""
