"""Turns a model's trace into the graph that a converter sees, in which no weight has values.

A converter would fold, transpose and copy a weight until nothing tells which it was, and would take
many times its memory. So it gets a stand-in for each use of a weight (stand_ins.py), and the
runtime's writer later puts the weight in that place.

evaluator.py goes through the trace op by op, and builds it again. Most other files are passes, each
a table of rules for some types of op. program.py lists the passes, and runs them.
"""
