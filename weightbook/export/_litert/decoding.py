"""The LiteRT operators that turn a packed codebook into a weight."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from weightbook import _codebooks
from weightbook._base import packing
from weightbook.export._litert.graph import Graph, Tensor, make
from weightbook.export._runtime.matrices import Matrix

# What a CAST operator adds to the file, measured with an output tensor of two axes.
_CAST_BYTES = 64


class LiteRTOps(_codebooks.GraphOps):
    """Each method appends built-in operators to a graph, and returns their result."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._widened: dict[Any, Tensor] = {}

    def decode(self, matrix: Matrix) -> Tensor:
        book = matrix.content
        assert isinstance(book, _codebooks.Codebook)
        weight = _codebooks.decode_in_graph(book, _codebooks.index_fields(book), self)
        return weight if matrix.factors is None else self.multiply(weight, matrix.factors[:, None])

    def unpack(self, field: packing.Field, shape: Sequence[int]) -> Tensor:
        numbers = self._as_int32(Tensor.of(field.packed))
        if field.width < 8:
            # Each byte is looked up in a table of the numbers that a byte can hold.
            table = (np.arange(256)[:, None] >> np.arange(0, 8, field.width)) % 2**field.width
            numbers = self._as_int32(self.gather(table.astype(np.uint8), numbers))
        count, size = field.packed.size * 8 // field.width, math.prod(shape)
        if count != size:  # The last byte has spare bits.
            bounds = map(Tensor.of_integers, ([0], [size]))
            numbers = self._apply("SLICE", [self.reshape(numbers, [count]), *bounds], [size])
        return self.reshape(numbers, shape)

    def join_channels(self, parts: list[Any], order: np.ndarray) -> Tensor:
        outer, _, inner = parts[0].shape
        shape = outer, len(order), inner
        joined = self._apply("CONCATENATION", parts, shape, make("ConcatenationOptions", axis=1))
        inputs = [joined, self._tensor(order)]
        return self._apply("GATHER", inputs, shape, make("GatherOptions", axis=1))

    def gather(self, values: np.ndarray, positions: Any) -> Tensor:
        shape = [*positions.shape, *values.shape[1:]]
        return self._apply("GATHER", [Tensor.of(values), positions], shape, make("GatherOptions"))

    def reshape(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        return values if values.shape == list(shape) else self._graph.reshape(values, shape)

    def transpose(self, values: Any, order: Sequence[int]) -> Tensor:
        shape = [values.shape[axis] for axis in order]
        return self._apply("TRANSPOSE", [values, Tensor.of_integers(order)], shape)

    def add(self, values: Any, terms: Any) -> Tensor:
        return self._apply("ADD", [values, self._tensor(terms)], values.shape, make("AddOptions"))

    def multiply(self, values: Any, factors: Any) -> Tensor:
        return self._apply("MUL", [values, self._tensor(factors)], values.shape, make("MulOptions"))

    def _tensor(self, operand: Tensor | np.ndarray) -> Tensor:
        """An array becomes a float32 or int32 tensor, stored in as few bytes as it can be."""
        if isinstance(operand, Tensor):
            return operand
        # Broadcasting puts back any leading axes of size 1.
        values = operand.reshape([*itertools.dropwhile(lambda n: n == 1, operand.shape)] or [1])
        if values.dtype.kind == "f":
            return Tensor.of(values)
        for dtype in np.uint8, np.int16:
            narrow = values.astype(dtype)
            if np.array_equal(narrow, values) and narrow.nbytes + _CAST_BYTES < 4 * values.size:
                # Weights of one shape need the same integers, and can share the CAST too.
                key = narrow.shape, narrow.tobytes()
                if key not in self._widened:
                    self._widened[key] = self._as_int32(Tensor.of(narrow))
                return self._widened[key]
        return Tensor.of_integers(values)

    def _as_int32(self, values: Tensor) -> Tensor:
        return self._graph.apply("CAST", [values], values.like(dtype="INT32"))

    def _apply(
        self, op: str, inputs: list[Tensor], shape: Sequence[int], options: Any = None
    ) -> Tensor:
        """Appends an operator whose result has the type of its first input."""
        return self._graph.apply(op, inputs, inputs[0].like(shape=list(shape)), options)
