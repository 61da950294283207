"""Folds the scalings and shifts after a product, such as a BatchNorm, into its weight and bias."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.export._lowering.evaluator import Deferred, Evaluator, Rule, constant
from weightbook.export._runtime.matrices import Matrix


@dataclasses.dataclass(frozen=True, eq=False)
class Product(Deferred):
    """A product or a convolution, whose last axis counts the matrix's channels.

    Attributes:
        multiply: Builds it, with a matrix of the same shape and kind in place of `matrix`.
        channel_shape: The last axes of the result, into which `reshapes` have split the channels.
        factors, bias: What each channel is multiplied by, and then gets added.
    """

    multiply: Callable[[Matrix], tf.Tensor]
    matrix: Matrix
    place: str
    channel_shape: tuple[int, ...]
    reshapes: tuple[Callable[[tf.Tensor], tf.Tensor], ...] = ()
    factors: np.ndarray | None = None
    bias: np.ndarray | None = None

    def tensor(self, evaluator: Evaluator) -> tf.Tensor:
        with evaluator.at(self.place):
            if self.factors is None:
                y = self.multiply(self.matrix)
            elif scaled := self.matrix.scaled(self.factors):
                y = self.multiply(scaled)
            else:
                y = self.multiply(self.matrix) * self.factors
            if self.bias is not None and self.bias.any():
                y = tf.nn.bias_add(y, self.bias) if y.shape.rank > 1 else y + self.bias
            for reshape in self.reshapes:
                y = reshape(y)
            return y

    def by_channel(self, value: Any) -> np.ndarray | None:
        """A number for each channel, if the value is a constant that varies along no other axis."""
        if (known := constant(value)) is None or not np.isfinite(known).all():
            return None
        if math.prod(known.shape[: -len(self.channel_shape)]) > 1:
            return None
        tail = known.reshape(known.shape[-len(self.channel_shape) :])
        fits = np.broadcast_shapes(tail.shape, self.channel_shape) == self.channel_shape
        return np.broadcast_to(tail, self.channel_shape).ravel() if fits else None


def _affine(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Product] | None:
    at = int(op.type in ("AddV2", "Mul") and not isinstance(inputs[0], Product))
    product = inputs[at]
    if not isinstance(product, Product) or op.inputs[at].shape.rank != op.outputs[0].shape.rank:
        return None
    if op.type == "BiasAdd" and op.get_attr("data_format") != b"NHWC":
        return None
    if (numbers := product.by_channel(inputs[1 - at])) is None:
        return None
    if op.type == "RealDiv" and not numbers.all():
        return None
    bias = np.zeros_like(numbers) if product.bias is None else product.bias
    if op.type not in ("Mul", "RealDiv"):
        bias = bias - numbers if op.type == "Sub" else bias + numbers
        return [dataclasses.replace(product, bias=bias)]
    numbers = numbers if op.type == "Mul" else 1 / numbers
    factors = numbers if product.factors is None else product.factors * numbers
    return [dataclasses.replace(product, factors=factors, bias=bias * numbers)]


def _reshape(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Product] | None:
    """The folding goes on past a reshape that keeps the channels at the end."""
    product, shape = inputs[0], op.outputs[0].shape
    if not isinstance(product, Product) or not shape.rank:
        return None
    for tail in (shape[start:] for start in reversed(range(shape.rank))):
        if tail.num_elements() == product.matrix.shape[0]:
            reshapes = *product.reshapes, lambda y: evaluator.evaluate(op, [y, *inputs[1:]])[0]
            return [dataclasses.replace(product, channel_shape=tuple(tail), reshapes=reshapes)]
    return None


RULES: dict[str, Rule] = {
    **dict.fromkeys(["BiasAdd", "AddV2", "Sub", "Mul", "RealDiv"], _affine),
    **dict.fromkeys(["Reshape", "Squeeze"], _reshape),
}
