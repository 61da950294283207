"""What the exporters for LiteRT and ONNX share.

exporting.py takes an `ExportedModel` through the steps, for a `Target`. Each try at writing the
file is a `Job`. checking.py runs the file on the inputs from samples.py. If it is wrong, faults.py
looks for the layers that need floats, and blame.py for an op that the converter got wrong.
"""
