"""Finds out how a step's results for a batch follow from those for its parts, if they do.

Splitting a batch is right for a mean over examples, and wrong for an in-batch softmax. `known`
recognizes the models that hold no code of the user's. For the others, `rehearsal` runs the step on
a few examples, `graphs` reads its ops, and `trial` compares the parts with the whole. `sharing` is
the way in, and decides what the replicas do.
"""
