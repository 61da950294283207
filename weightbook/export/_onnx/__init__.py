"""ONNX files.

target.py has what we know of ONNX Runtime. writer.py reads the converted graph (graph.py), finds
the node that reads each stand-in, and runs these passes over it:

1. mending.py undoes some of what tf2onnx does.
2. static.py gives products integer activations.
3. dynamic.py gives integer weights to the products and lookups that still read floats.
4. fusing.py replaces groups of nodes by operators that have faster kernels.
5. decoding.py unpacks any other weight, which the runtime does when it loads the file.
"""
