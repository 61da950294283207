"""Passes values through calls and copies, and knows the shapes that are fixed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.export._lowering.evaluator import Evaluator, Rule, constant


def _copy(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any]:
    return inputs


def _cast(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    return inputs if op.inputs[0].dtype == op.outputs[0].dtype else None


def _whole_slice(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    before, after, strides = op.inputs[0].shape, op.outputs[0].shape, constant(inputs[3])
    is_whole = before.is_fully_defined() and before == after
    return inputs[:1] if is_whole and strides is not None and (strides == 1).all() else None


def _reshape(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> Sequence[Any] | None:
    """Spells out the sizes that Keras knows. A converter cannot tell them from their arithmetic."""
    x, sizes = inputs
    if constant(sizes) is not None or not (known := op.outputs[0].shape).rank or 0 in known:
        return None
    if known.as_list().count(None) <= 1:
        return evaluator.evaluate(op, [x, np.array([n or -1 for n in known], sizes.dtype.name)])
    parts = [tf.constant(n, sizes.dtype) if n else sizes[i] for i, n in enumerate(known)]
    return evaluator.emit(op, [x, tf.stack(parts)]) if any(known) else None


def _inline(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any]:
    return evaluator.run(evaluator.call(op, op.get_attr("f")), inputs)


def _shape(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    shape = inputs[0].shape if isinstance(inputs[0], tf.Tensor) else op.inputs[0].shape
    if not shape.is_fully_defined():
        return None
    value = shape.as_list() if op.type == "Shape" else shape.num_elements()
    return [np.array(value, op.outputs[0].dtype.as_numpy_dtype)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Identity", "IdentityN", "StopGradient", "EnsureShape"], _copy),
    **dict.fromkeys(["PartitionedCall", "StatefulPartitionedCall"], _inline),
    **dict.fromkeys(["Shape", "Size"], _shape),
    "Cast": _cast,
    "Reshape": _reshape,
    "StridedSlice": _whole_slice,
}
