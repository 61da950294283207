"""Writes in plain ops what Keras and TensorFlow write with ops that a runtime lacks."""

from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.export._lowering.evaluator import Evaluator, Rule, constant


def _without_signed_zeros(
    evaluator: Evaluator, op: tf.Operation, inputs: list[Any]
) -> list[Any] | None:
    """Keras's argmax and argmin read each sign bit, so that -0.0 counts as less than 0.0."""
    value = constant(inputs[1])
    is_tiny = value is not None and value.dtype.kind == "f" and not value.ndim
    readers = {each.type for each in op.outputs[0].consumers()}
    is_for_argmax = readers <= {"ArgMax", "ArgMin", "Reshape", "Shape"}
    return inputs[2:] if is_tiny and is_for_argmax and value == -np.finfo("float32").tiny else None


def _times_zero(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    """Such as a recurrent layer's first state. A converter would swap the next product's inputs."""
    (y,), known = op.outputs, (x for x in map(constant, inputs) if x is not None)
    is_zero = y.shape.is_fully_defined() and any(x.shape == y.shape and not x.any() for x in known)
    return [np.zeros(y.shape, y.dtype.as_numpy_dtype)] if is_zero else None


def _new_axes(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    """Such as `mask[None, None, :, :]`, which LiteRT's converter refuses with two open sizes."""
    new, whole = op.get_attr("new_axis_mask"), op.get_attr("begin_mask") & op.get_attr("end_mask")
    dots, strides = op.get_attr("ellipsis_mask"), constant(inputs[3])
    rank = op.outputs[0].shape.rank
    if not new or op.inputs[0].shape.is_fully_defined() or strides is None or not rank:
        return None
    if (strides != 1).any() or new | whole | dots != 2 ** len(strides) - 1:
        return None
    x = evaluator.tensor(inputs[0])
    for i in (i for i in range(len(strides)) if new >> i & 1):
        x = tf.expand_dims(x, rank - len(strides) + i if 0 < dots < 2**i else i)
    return [x]


def _round(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    """Both formats have ops that round to 256 values, and none for another number."""
    first, last = int(op.get_attr("narrow_range")), 2 ** op.get_attr("num_bits") - 1
    low, high = map(constant, inputs[1:])
    if (first, last) == (0, 255) or low is None or high is None:
        return None
    # As in TensorFlow, the range is shifted so that zero is exact.
    step = (high - low) / np.float32(last - first)
    zero = np.floor(np.clip(first - low / step, first, last) + 0.5)
    integers = tf.floor(evaluator.tensor(inputs[0]) / step + 0.5)
    return [tf.clip_by_value(integers, first - zero, last - zero) * step]


RULES: dict[str, Rule] = {
    "SelectV2": _without_signed_zeros,
    "Mul": _times_zero,
    "StridedSlice": _new_axes,
    "FakeQuantWithMinMaxVars": _round,
}
