"""ONNX files.

saving.py runs tf2onnx on a model whose clustered weights are inputs, and then supplies those:
products.py gives grids to ONNX Runtime's integer kernels, and decoding.py unpacks any other
codebook. graph.py edits the graph for both.
"""
