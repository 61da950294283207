"""Leaves out the reshapes around a product of sequences, such as a Dense layer's.

Keras writes it as `tf.tensordot`, which flattens the input and computes the result's shape. If that
is known only when the file runs, each such product costs two copies and a break in the delegate.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.export._lowering import products
from weightbook.export._lowering.evaluator import Deferred, Evaluator, Rule
from weightbook.export._lowering.folding import Product
from weightbook.export._lowering.views import View


@dataclasses.dataclass(frozen=True, eq=False)
class _Flattened(Deferred):
    """A value with all its axes but the last joined, which are those of `traced`."""

    value: Any
    traced: tf.Tensor

    def tensor(self, evaluator: Evaluator) -> tf.Tensor:
        x = evaluator.tensor(self.value)
        return tf.reshape(x, [-1, x.shape[-1]])


def _reshape(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    value, (x, sizes), (y,) = inputs[0], op.inputs, op.outputs
    if isinstance(value, _Flattened):
        return [value.value] if _starts_like(value.traced, sizes) else None
    if isinstance(value, View | np.ndarray) or (x.shape.rank or 0) < 3 or not x.shape[-1]:
        return None
    readers = [each for each in y.consumers() if each.type == "MatMul" and each.inputs[0] is y]
    if not readers or readers[0].get_attr("transpose_a") or readers[0].get_attr("transpose_b"):
        return None
    if readers[0].inputs[1].shape[0] != x.shape[-1]:
        return None
    return [_Flattened(value, x.op.inputs[0] if _moves_nothing(x.op) else x)]


def _moves_nothing(op: tf.Operation) -> bool:
    order = tf.get_static_value(op.inputs[1]) if op.type == "Transpose" else None
    return order is not None and order.tolist() == sorted(order)


def _transpose(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    return inputs[:1] if _moves_nothing(op) else None


def _starts_like(traced: tf.Tensor, sizes: tf.Tensor) -> bool:
    """Whether these are the tensor's sizes but the last, and one more."""
    if (known := tf.get_static_value(sizes)) is not None:
        return known[:-1].tolist() == traced.shape.as_list()[:-1]
    if sizes.op.type != "ConcatV2" or sizes.shape != [traced.shape.rank]:
        return False
    if (first := sizes.op.inputs[0].op).type != "GatherV2" or first.inputs[0].op.type != "Shape":
        return False
    axes = np.ravel(tf.get_static_value(first.inputs[1])).tolist()
    return first.inputs[0].op.inputs[0] is traced and axes == list(range(traced.shape.rank - 1))


def _multiply(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    flat, view = inputs[0], View.of(inputs[1])
    if not (isinstance(flat, _Flattened) and view and (matrix := view.matrix([1], [0]))):
        return None
    build = functools.partial(products.multiply, evaluator, evaluator.tensor(flat.value))
    return [_Flattened(Product(build, matrix, evaluator.place, matrix.shape[:1]), flat.traced)]


RULES: dict[str, Rule] = {"Reshape": _reshape, "Transpose": _transpose, "MatMul": _multiply}
