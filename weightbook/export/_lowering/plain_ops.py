"""Writes in plain ops what Keras and TensorFlow write with ops that a runtime lacks."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.export._lowering.evaluator import Evaluator, Rule, constant
from weightbook.kernels._layout import shape_of


def _without_signed_zeros(
    evaluator: Evaluator, op: tf.Operation, inputs: list[Any]
) -> list[Any] | None:
    """Keras's argmax and argmin read each sign bit, so that -0.0 counts as less than 0.0."""
    value = constant(inputs[1])
    is_tiny = value is not None and value.dtype.kind == "f" and not value.ndim
    readers = {each.type for each in op.outputs[0].consumers()}
    is_for_argmax = readers <= {"ArgMax", "ArgMin", "Reshape", "Shape"}
    return inputs[2:] if is_tiny and is_for_argmax and value == -np.finfo("float32").tiny else None


def _select(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    """Keras's attention makes its mask as large as the scores, with `ones_like(scores) & mask`."""
    mask, x = inputs[:2]

    def is_ones(y: tf.Tensor) -> bool:
        if y.op.type == "Fill":
            sizes, y = y.op.inputs
            is_like_x = sizes.op.type == "Shape" and sizes.op.inputs[0] is x
        else:
            is_like_x = y.op.type == "Const" and y.shape.as_list() == x.shape
        return is_like_x and bool(np.all(tf.get_static_value(y)))

    def factors(y: tf.Tensor) -> list[tf.Tensor]:
        return (
            [z for each in y.op.inputs for z in factors(each)] if y.op.type == "LogicalAnd" else [y]
        )

    given = factors(mask) if tf.is_symbolic_tensor(mask) and tf.is_symbolic_tensor(x) else []
    if 0 < len(needed := [y for y in given if not is_ones(y)]) < len(given):
        return [tf.where(functools.reduce(tf.logical_and, needed), x, evaluator.tensor(inputs[2]))]
    return _without_signed_zeros(evaluator, op, inputs)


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


def _update_slice(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    """`keras.ops.slice_update`, as a cache is written. A start that is too late is moved back."""
    if evaluator.preferences.updates_slices:
        return None
    (old, new, starts), is_new = map(evaluator.tensor, inputs), tf.constant(True)
    rank, sizes, counts = old.shape.rank, shape_of(old), shape_of(new)
    for axis in range(rank):
        if old.shape[axis] is None or old.shape[axis] != new.shape[axis]:
            size, count = sizes[axis], counts[axis]
            start = tf.minimum(tf.maximum(tf.cast(starts[axis], tf.int32), 0), size - count)
            places = tf.range(size) - start
            nearest = tf.minimum(tf.maximum(places, 0), count - 1)
            new = tf.gather(new, nearest, axis=axis)
            is_new &= tf.reshape(places == nearest, [-1] + [1] * (rank - axis - 1))
    return [tf.where(is_new, new, old)]


def _reshape_back(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    """Drops reshapes that undo each other. With an open size, the converters would keep them."""
    x, sizes = inputs[0], constant(inputs[1])
    if sizes is None or not isinstance(x, tf.Tensor):
        return None
    chain = [x]
    while chain[-1].op.type == "Reshape":
        chain.append(chain[-1].op.inputs[0])
    wanted = [None if n < 0 else n for n in sizes.tolist()]
    alike = [each for each in chain if each.shape.rank and each.shape.as_list() == wanted]
    return alike[-1:] or None


RULES: dict[str, Rule] = {
    "SelectV2": _select,
    "Mul": _times_zero,
    "Reshape": _reshape_back,
    "StridedSlice": _new_axes,
    "FakeQuantWithMinMaxVars": _round,
    "XlaDynamicUpdateSlice": _update_slice,
}
