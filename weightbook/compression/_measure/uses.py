"""Finds, in a traced graph, the products, convolutions and lookups that read a weight.

Calibration needs the inputs that a weight is multiplied with. Reading them from the graph needs no
case for each layer class, and sees a tied weight in each of its roles.
"""

import dataclasses
import functools
import math
import string
from collections.abc import Callable, Iterator

import tensorflow as tf

from weightbook.compression._measure import convolutions
from weightbook.compression._measure.convolutions import Factors

# A weight may be transposed or reshaped on its way to an operation. For each axis of the tensor
# that it has become, this lists the weight's own axes that it runs over, but for those of size 1.
_Axes = list[tuple[int, ...]]
_Factors = Callable[[tf.Tensor, int, tf.Tensor], Factors]

# For each op, the attributes that say whether its two operands are transposed.
_MATMULS = {
    "MatMul": ("transpose_a", "transpose_b"),
    "BatchMatMul": ("adj_x", "adj_y"),
    "BatchMatMulV2": ("adj_x", "adj_y"),
    "BatchMatMulV3": ("adj_x", "adj_y"),
}


@dataclasses.dataclass(frozen=True)
class Use:
    """An operation that is linear in the weight, seen as a matrix `[channels, columns]`.

    Attributes:
        output: The operation's result.
        factors: Takes the gradient at `output`, the most patches that a convolution should give,
            and a seed to draw them with. A transposed convolution gives the columns of one
            position in its kernel.
    """

    output: tf.Tensor
    factors: _Factors


class _UnknownUseError(Exception):
    """The weight is read in a way that this module does not understand."""


def uses_of(weight: tf.Tensor, axis: tuple[int, ...]) -> list[Use] | None:
    """Every use of `weight`, whose channels are along `axis`, or None if one is not understood."""
    axes: _Axes = [(a,) if n > 1 else () for a, n in enumerate(weight.shape)]
    channels = sum((axes[a] for a in axis), ())
    columns = tuple(a for a in sum(axes, ()) if a not in channels)
    try:
        return [
            _use(op, position, seen, channels, columns)
            for op, position, seen in _consumers(weight, axes, weight.shape)
        ]
    except _UnknownUseError:
        return None


def _consumers(
    tensor: tf.Tensor, axes: _Axes, shape: tf.TensorShape
) -> Iterator[tuple[tf.Operation, int, _Axes]]:
    """Each operation that reads the tensor, with the tensor's position among its inputs.

    It follows the tensor through operations that only cast or rearrange it.
    """
    for op in sorted(set(tensor.consumers()), key=lambda op: op.name):  # The same in every run.
        if op.type in ("Identity", "Cast"):
            yield from _consumers(op.outputs[0], axes, shape)
        elif op.type == "Transpose" and (order := tf.get_static_value(op.inputs[1])) is not None:
            yield from _consumers(op.outputs[0], [axes[a] for a in order], shape)
        elif op.type in ("Reshape", "ExpandDims", "Squeeze"):
            yield from _consumers(op.outputs[0], _reshaped_axes(axes, op.outputs[0], shape), shape)
        elif op.type not in ("Shape", "Size", "Rank"):
            yield from ((op, i, axes) for i, x in enumerate(op.inputs) if x is tensor)


def _reshaped_axes(axes: _Axes, result: tf.Tensor, shape: tf.TensorShape) -> _Axes:
    """A reshape may merge the weight's axes, or part them again. It may not split one of them."""
    if not result.shape.is_fully_defined():
        raise _UnknownUseError
    remaining, groups = list(sum(axes, ())), []
    for size in result.shape:
        group: tuple[int, ...] = ()
        while math.prod(shape[a] for a in group) < size:
            group += (remaining.pop(0),)
        if math.prod(shape[a] for a in group) != size:
            raise _UnknownUseError
        groups.append(group)
    return groups


def _use(
    op: tf.Operation,
    position: int,
    axes: _Axes,
    channels: tuple[int, ...],
    columns: tuple[int, ...],
) -> Use:
    if op.type == "Einsum" or op.type in _MATMULS:
        factors, outputs, inputs = _product(op, position, axes)
    elif op.type in ("Conv2D", "Conv3D") and position == 1 and convolutions.is_understood(op):
        factors = functools.partial(convolutions.factors, op)
        outputs, inputs = axes[-1], sum(axes[:-1], ())
    elif op.type in ("Conv2DBackpropInput", "Conv3DBackpropInputV2") and position == 1:
        factors = _transposed_convolution(op)
        outputs, inputs = axes[-2], sum(axes[:-2], ()) + axes[-1]
    elif op.type == "GatherV2" and position == 0 and _is_row_lookup(op) and axes[0] == channels:
        factors, outputs, inputs = _lookup(op), axes[0], sum(axes[1:], ())
    else:
        raise _UnknownUseError
    if (outputs, inputs) == (channels, columns):
        return Use(op.outputs[0], factors)
    # The weight is applied transposed: this operation sums over its channels.
    if (inputs, outputs) == (channels, columns) and "Backprop" not in op.type:
        return Use(op.outputs[0], lambda *arguments: _swapped(factors(*arguments)))
    raise _UnknownUseError


def _product(
    op: tf.Operation, position: int, axes: _Axes
) -> tuple[_Factors, tuple[int, ...], tuple[int, ...]]:
    """The factors, and the weight's axes that reach the output and that are summed over."""
    operands, result = _equation(op, position).split("->")
    if len(op.inputs) != 2:
        raise _UnknownUseError
    own, other = operands.split(",")[position], operands.split(",")[1 - position]
    # Each axis of the weight must be either summed over or kept. A batch of matrices is both.
    if len(set(own)) != len(axes) or any((c in other) == (c in result) for c in own):
        raise _UnknownUseError
    sizes = dict(zip(own, op.inputs[position].shape, strict=True))
    letters = sorted(own, key=lambda c: axes[own.index(c)])
    summed, kept = ("".join(c for c in letters if c in text) for text in (other, result))
    samples = "..." * ("..." in other) + "".join(
        c for c in other if c in result and c in string.ascii_letters
    )

    def matrix(tensor: tf.Tensor, text: str, last: str) -> tf.Tensor:
        moved = tf.einsum(f"{text}->{samples}{last}", tensor)
        return tf.reshape(moved, [-1, math.prod(sizes[c] for c in last)])

    def factors(gradient: tf.Tensor, *_: object) -> Factors:
        inputs = op.inputs[1 - position]
        return Factors(matrix(gradient, result, kept), matrix(inputs, other, summed))

    outputs, inputs = (sum((axes[own.index(c)] for c in text), ()) for text in (kept, summed))
    return factors, outputs, inputs


def _equation(op: tf.Operation, position: int) -> str:
    """The product as an einsum, in which the operand that is not the weight may be a batch."""
    if op.type == "Einsum":
        return op.get_attr("equation").decode()
    flips = map(op.get_attr, _MATMULS[op.type])
    operands = [
        text[::-1] if flip else text for text, flip in zip(("ij", "jk"), flips, strict=True)
    ]
    operands[1 - position] = f"...{operands[1 - position]}"
    return f"{','.join(operands)}->...ik"


def _swapped(factors: Factors) -> Factors:
    return factors._replace(
        by_channel=factors.by_column, by_column=factors.by_channel, window_means=None
    )


def _transposed_convolution(op: tf.Operation) -> _Factors:
    return lambda gradient, *_: convolutions.transposed_factors(op, gradient)


def _is_row_lookup(op: tf.Operation) -> bool:
    return tf.get_static_value(op.inputs[2]) == 0 and not op.get_attr("batch_dims")


def _lookup(op: tf.Operation) -> _Factors:
    width = math.prod(op.inputs[0].shape[1:])
    ids = tf.reshape(op.inputs[1], [-1])
    return lambda gradient, *_: Factors(ids, tf.reshape(gradient, [-1, width]))
