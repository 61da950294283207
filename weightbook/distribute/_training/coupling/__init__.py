"""Finds out how a step's results for a batch follow from those for its parts, if they do.

Splitting a batch is right for a mean over examples, and wrong for an in-batch softmax. `known`
recognizes the models that hold no code of the user's. For the others, `rehearsal` runs the step on
a few examples, `graphs` reads its ops, and `plan` compares the parts with the whole.
"""

from weightbook.distribute._training.coupling.plan import Plan, make_plan

__all__ = ["Plan", "make_plan"]
