"""Looks for ops that mix examples, in a graph where only the number of examples is unknown.

A few examples need not show it: a mean over a mask is a plain mean as long as nothing is masked.
"""

from collections.abc import Iterable

import tensorflow as tf

from weightbook.distribute._cluster import steps

_READ_ONLY_SHAPES = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_REDUCTIONS = {"Sum", "Mean", "Max", "Min", "Prod", "MatMul", "Einsum"}
_DIVISIONS = {"RealDiv", "DivNoNan"}
_ADDING_UP = {"Sum", "Mean", "AddV2", "AddN", "Sub", "Neg", "Mul", *_DIVISIONS}
_ADDING_UP |= {"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims"}
_NOT_LINEAR = {"Sqrt", "Rsqrt", "Square", "Pow", "Log", "Exp", "Abs", "Maximum", "Minimum"}
_NOT_LINEAR |= {"SquaredDifference", "Reciprocal", "Relu"}


def leading_to(tensor: tf.Tensor) -> set[tf.Operation]:
    found, pending = set(), [tensor.op]
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += [x.op for x in op.inputs]
    return found


def communicates(ops: Iterable[tf.Operation]) -> bool:
    return any(steps.RECEIVED in op.name for op in ops)


def bending_totals(graph: tf.Graph, batch: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """The ops that take a total over the batch, and are not linear in it."""
    of_data, totals, found = {x.op for x in batch}, set(), set()
    for op in graph.get_operations():  # Each comes after its inputs.
        inputs = [x for x in op.inputs if x.op in of_data]
        if not inputs or not op.outputs or op.type in _READ_ONLY_SHAPES:
            continue
        of_data.add(op)
        takes_total = any(x.op in totals for x in inputs)
        reduces = op.type in _REDUCTIONS and not inputs[0].shape.is_fully_defined()
        if op.outputs[0].shape.is_fully_defined() and (takes_total or reduces):
            totals.add(op)
        if takes_total and op.outputs[0].dtype.is_floating:
            divides = op.type in _DIVISIONS and op.inputs[1].op in totals
            if divides or op.type in _NOT_LINEAR or (op.type == "Mul" and len(inputs) == 2):
                found.add(op)
    return found


def pairs_or_picks(ops: Iterable[tf.Operation]) -> bool:
    """Whether an op pairs each example with each, or keeps only some of them."""
    for op in ops:
        unknown = sorted(map(_unknown_sizes, op.inputs))
        takes_two = len(unknown) > 1 and unknown[-2] > 0 and bool(op.outputs)
        if op.type == "Where" or (takes_two and _unknown_sizes(op.outputs[0]) > unknown[-1]):
            return True
    return False


def hides_ops(ops: Iterable[tf.Operation]) -> bool:
    """Whether an op calls a function or runs a loop, into which these checks do not look."""
    return any(name in op.type for op in ops for name in ("PartitionedCall", "PyFunc", "While"))


def divides_by(ops: Iterable[tf.Operation], number: int) -> bool:
    """Whether an op divides a scalar by this constant, or values that are then only added up."""
    for op in ops:
        if op.type in ("Mul", *_DIVISIONS):
            wanted = 1 / number if op.type == "Mul" else number
            constants = [tf.get_static_value(x) for x in op.inputs if x.shape.rank == 0]
            is_number = any(x is not None and abs(x / wanted - 1) < 1e-6 for x in constants)
            if is_number and _is_added_up(op):
                return True
    return False


def _is_added_up(op: tf.Operation) -> bool:
    seen, pending = {op}, [op]
    while pending:
        if (result := pending.pop().outputs[0]).shape.rank == 0:
            return True
        pending += (found := {x for x in result.consumers() if x.type in _ADDING_UP} - seen)
        seen |= found
    return False


def _unknown_sizes(tensor: tf.Tensor) -> int:
    return 0 if tensor.shape.rank is None else tensor.shape.as_list().count(None)
