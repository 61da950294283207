"""Files for LiteRT and LiteRT Micro.

target.py has what we know of the two runtimes, and versions.py of LiteRT's releases. writer.py
reads the converted graph (graph.py, flatbuffer.py), and runs these passes over it:

1. fusing.py finds the op that reads each stand-in, and gives it its bias and activation.
2. static.py gives ops integer activations.
3. slow_ops.py replaces some float ops that XNNPACK lacks.
4. sparse.py leaves out the zeros of pruned weights.
5. dynamic.py gives integer weights to the products and lookups that still read floats.
6. floats.py gives floats to the rest, which decoding.py may unpack in the first inference.

For LiteRT Micro, micro_ops.py replaces the ops that it lacks, and tables.py adds lookup tables.
"""
