"""Gives each matrix product, einsum and lookup one form, with its weight as `[channels, columns]`.

What an integer kernel cannot hold, such as a scale for each column, goes around it in plain ops.
"""

import dataclasses
import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.export._lowering.evaluator import Evaluator, Rule, compute, constant
from weightbook.export._lowering.folding import Product
from weightbook.export._lowering.stand_ins import Role, Use
from weightbook.export._lowering.views import View
from weightbook.export._runtime.matrices import Matrix


def multiply(
    evaluator: Evaluator, x: tf.Tensor, matrix: Matrix, is_patches: bool = False
) -> tf.Tensor:
    """`x @ matrix.T`."""
    uses, columns = _for_kernels(evaluator, matrix, Role.PRODUCT)
    scaled, parts = x if columns is None else x * columns[0], []
    for use in (dataclasses.replace(u, is_patches=is_patches, rows=row_count(x)) for u in uses):
        spare = use.shape[1] - matrix.shape[1]
        padded = tf.pad(scaled, [(0, 0)] * (x.shape.rank - 1) + [(0, spare)]) if spare else scaled
        parts.append(_times_transposed(padded, evaluator.stand_in(use)))
    y = tf.concat(parts, -1) if parts[1:] else parts[0]
    if columns is None or not columns[1].any():
        return y
    return y + _times_transposed(x, tf.constant(columns[1:]))


def row_count(x: tf.Tensor) -> float:
    """The pixels or tokens of each example. An open number counts as infinite."""
    return x.shape[1:-1].num_elements() or np.inf


def with_last_axes(x: tf.Tensor, count: int, sizes: Sequence[int]) -> tf.Tensor:
    """Reshapes the last `count` axes to `sizes`."""
    if x.shape[x.shape.rank - count :] == sizes:
        return x
    kept = x.shape.as_list()[: x.shape.rank - count]
    if kept.count(None) > 1:
        y = tf.reshape(x, tf.concat([tf.shape(x)[: len(kept)], sizes], 0))
    else:
        y = tf.reshape(x, [*(-1 if n is None else n for n in kept), *sizes])
    y.set_shape([*kept, *sizes])
    return y


def _times_transposed(x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    if x.shape.rank == 2:
        return tf.raw_ops.MatMul(a=x, b=matrix, transpose_b=True)
    if x.shape.rank <= 5:  # LiteRT's limit.
        return tf.raw_ops.BatchMatMulV2(x=x, y=matrix, adj_y=True)
    y = _times_transposed(tf.reshape(x, [-1, matrix.shape[1]]), matrix)
    return tf.reshape(y, tf.concat([tf.shape(x)[:-1], matrix.shape[:1]], 0))


def _for_kernels(
    evaluator: Evaluator, matrix: Matrix, role: Role
) -> tuple[list[Use], np.ndarray | None]:
    """The uses of the grid's parts, with rows that the kernel takes, and its columns' factors."""
    (matrix, columns), uses = matrix.without_column_factors(), []
    for part in matrix.parts():
        use = Use(part, role, part.shape, evaluator.place)
        part = part.padded(evaluator.preferences.row_multiple(use))
        uses.append(dataclasses.replace(use, matrix=part, shape=part.shape))
    return uses, columns


def _contraction(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    """Any product in which each axis of the weight is either summed over or kept."""
    views = list(map(View.of, inputs))
    if len(views) != 2 or not any(views) or any(x.shape.rank is None for x in op.inputs):
        return None
    if all(views) and any(constant(value) is not None for value in inputs):
        # Such as a recurrent layer's first state, times its kernel.
        return compute(op, [view.values() for view in views if view])
    at = int(views[1] is not None)
    *operands, result = _letters(op)
    view, own, other = views[at], operands[at], operands[1 - at]
    assert view is not None
    summed, added = [c for c in own if c in other], [c for c in result if c in own]
    kept = [c for c in result if c in other]
    if sorted(summed + added) != sorted(own) or sorted(kept + summed) != sorted(other):
        return None
    if not (summed and added and kept) or len({*kept, *added}) != len(result):
        return None
    sizes = dict(zip(own, view.shape, strict=True))
    if any(op.inputs[1 - at].shape[other.index(c)] not in (None, sizes[c]) for c in summed):
        return None  # It broadcasts.
    if not (matrix := view.matrix(*([own.index(c) for c in part] for part in (added, summed)))):
        return None

    x = _transposed(evaluator.tensor(inputs[1 - at]), other, kept + summed)
    x = with_last_axes(x, len(summed), [math.prod(sizes[c] for c in summed)])
    shape = tuple(sizes[c] for c in added)
    split = functools.partial(with_last_axes, count=1, sizes=shape)
    build = functools.partial(multiply, evaluator, x)
    product = Product(build, matrix, evaluator.place, shape, (split,))
    if kept + added == list(result):
        return [product]
    return [_transposed(product.tensor(evaluator), kept + added, result)]


def _letters(op: tf.Operation) -> list[str]:
    """The axes of both operands and of the result, as in an einsum without an ellipsis."""
    if op.type == "Einsum":
        terms = op.get_attr("equation").decode().replace("->", ",").split(",")
    else:
        names = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        first, second = map(op.get_attr, names)
        terms = ["...ji" if first else "...ij", "...kj" if second else "...jk", "...ik"]
    unused = "".join(c for c in string.ascii_letters if c not in "".join(terms))
    ranks = (x.shape.rank for x in (*op.inputs, *op.outputs))
    return [
        term.replace("...", unused[len(unused) - (rank - len(term) + 3) :])
        for term, rank in zip(terms, ranks, strict=True)
    ]


def _transposed(x: tf.Tensor, letters: Sequence[str], order: Sequence[str]) -> tf.Tensor:
    return x if list(letters) == list(order) else tf.transpose(x, list(map(letters.index, order)))


def _lookup(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    table, ids, axis = inputs
    if not isinstance(table, View) or len(table.shape) < 2 or op.get_attr("batch_dims"):
        return None
    if constant(axis) != 0 or not (matrix := table.matrix([0], range(1, len(table.shape)))):
        return None
    (first, *last), columns = _for_kernels(evaluator, matrix, Role.LOOKUP)

    def gathered(use: Use, ids: tf.Tensor) -> tf.Tensor:
        rows = tf.gather(evaluator.stand_in(use), ids)
        return rows if use.shape[1] == matrix.shape[1] else rows[..., : matrix.shape[1]]

    ids, count = evaluator.tensor(ids), first.shape[0]
    rows = gathered(first, tf.minimum(ids, count - 1) if last else ids)
    if last:
        is_first = tf.expand_dims(ids < count, -1)
        rows = tf.where(is_first, rows, gathered(last[0], tf.maximum(ids - count, 0)))
    if columns is not None:
        rows = rows * columns[0] + columns[1]
    return [with_last_axes(rows, 1, table.shape[1:])]


CONTRACTIONS = "MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"
RULES: dict[str, Rule] = {**dict.fromkeys(CONTRACTIONS, _contraction), "GatherV2": _lookup}
