"""LiteRT files.

saving.py runs TensorFlow's converter, whose result has float weights, and then replaces those:
- integer_ops.py gives grids to the runtime's integer kernels.
- packing.py packs any other codebook. matching.py finds it, and decoding.py adds its decoder.

For integer activations, int8.py drives the converter's own quantization, trained.py restores
a quantized model's integers in the result, and micro.py adds lookup tables. graph.py edits
the flatbuffer for all of them.
"""
