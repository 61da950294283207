"""Gives each convolution one form, with its weight as `[filters, height, width, inputs]`."""

import dataclasses
from typing import Any

import tensorflow as tf

from weightbook.export._lowering import patches, products
from weightbook.export._lowering.evaluator import Evaluator, Rule
from weightbook.export._lowering.folding import Product
from weightbook.export._lowering.patches import Window
from weightbook.export._lowering.stand_ins import Role, Use
from weightbook.export._lowering.views import View
from weightbook.export._runtime.matrices import Matrix


def window_of(op: tf.Operation) -> Window | None:
    """None for the layouts and paddings that Keras's layers do not use on a CPU."""
    padding, size = op.get_attr("padding").decode(), op.inputs[1].shape[:2]
    if op.get_attr("data_format") != b"NHWC" or padding == "EXPLICIT":
        return None
    strides, dilations = (tuple(op.get_attr(name)[1:3]) for name in ("strides", "dilations"))
    return Window(tuple(size), strides, dilations, padding) if size.is_fully_defined() else None


def convolve(
    evaluator: Evaluator, op: tf.Operation, image: Any, weight: Any, window: Window
) -> Product | None:
    """`op` says only whether it is depthwise."""
    if not (view := View.of(weight)):
        return None
    is_depthwise = op.type == "DepthwiseConv2dNative"
    if not (matrix := view.matrix(*([[2, 3], [0, 1]] if is_depthwise else [[3], [0, 1, 2]]))):
        return None
    x, inputs = evaluator.tensor(image), 1 if is_depthwise else view.shape[2]
    channels = view.shape[2] if is_depthwise else x.shape[-1] or inputs
    # A group for each channel is the same as a depthwise convolution, whose kernel is faster.
    role = Role.DEPTHWISE if is_depthwise or inputs == 1 < channels else Role.CONVOLUTION
    shape = matrix.shape[0], *window.size, inputs
    use = Use(matrix, role, shape, evaluator.place, rows=products.row_count(x))

    def multiply(matrix: Matrix) -> tf.Tensor:
        own = dataclasses.replace(use, matrix=matrix)
        is_whole = role is Role.CONVOLUTION and inputs == channels
        if is_whole and evaluator.preferences.takes_patches(own):
            copied = patches.extract(x, window)
            return products.multiply(evaluator, copied, matrix, max(window.size) > 1)
        kernel = tf.transpose(evaluator.stand_in(own), [1, 2, 3, 0])
        if role is Role.CONVOLUTION:
            return tf.raw_ops.Conv2D(input=x, filter=kernel, **window.attributes())
        kernel = tf.reshape(kernel, [*window.size, channels, -1])
        return tf.raw_ops.DepthwiseConv2dNative(input=x, filter=kernel, **window.attributes())

    return Product(multiply, matrix, evaluator.place, matrix.shape[:1])


def _convolution(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    product = (window := window_of(op)) and convolve(evaluator, op, inputs[0], inputs[1], window)
    return [product] if product else None


def _transposed(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    sizes, weight, image = inputs
    if not (view := View.of(weight)) or not (window := window_of(op)):
        return None
    if not (matrix := view.matrix([2], [0, 1, 3])):
        return None
    x, shape = evaluator.tensor(image), (view.shape[2], *window.size, view.shape[3])

    def multiply(matrix: Matrix) -> tf.Tensor:
        kernel = evaluator.stand_in(Use(matrix, Role.TRANSPOSED, shape, evaluator.place))
        (y,) = evaluator.emit(op, [sizes, tf.transpose(kernel, [1, 2, 0, 3]), x])
        y.set_shape(op.outputs[0].shape)
        return y

    return [Product(multiply, matrix, evaluator.place, matrix.shape[:1])]


TYPES = "Conv2D", "DepthwiseConv2dNative"
RULES: dict[str, Rule] = {**dict.fromkeys(TYPES, _convolution), "Conv2DBackpropInput": _transposed}
