"""The LiteRT operators that turn a packed codebook into a weight."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from weightbook import _codebooks
from weightbook.export._litert.graph import Graph, Op, Type, make
from weightbook.export._litert.matching import Match

# What a CAST operator adds to the file, measured with an output tensor of two axes.
_CAST_BYTES = 64

# A tensor of the graph, by its index; or an array, which becomes a constant.
Operand = int | np.ndarray


class LiteRTOps(_codebooks.GraphOps):
    """Each method appends built-in operators to a graph, and returns their result."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._widened: dict[Any, int] = {}

    def decode(self, match: Match, shape: Sequence[int]) -> int:
        """The whole of a constant of this shape."""
        codebook = match.codebook
        weight = _codebooks.decode_in_graph(codebook, _codebooks.index_fields(codebook), self)
        if match.order is not None:
            weight = self.reshape(self.transpose(weight, match.order), shape)
        return weight if match.scales is None else self.multiply(weight, match.scales)

    def unpack(self, field: _codebooks.Field, shape: Sequence[int]) -> int:
        numbers = self._as_int32(self._graph.constant(field.packed))
        if field.width < 8:
            # Each byte is looked up in a table of the numbers that a byte can hold.
            table = (np.arange(256)[:, None] >> np.arange(0, 8, field.width)) % 2**field.width
            numbers = self._as_int32(self.gather(table.astype(np.uint8), numbers))
        count, size = math.prod(self._graph.shape(numbers)), math.prod(shape)
        if count != size:  # The last byte has spare bits.
            inputs = [
                self.reshape(numbers, [count]),
                self._graph.integers([0]),
                self._graph.integers([size]),
            ]
            numbers = self._apply(Op.SLICE, inputs, [size])
        return self.reshape(numbers, shape)

    def join_channels(self, parts: list[int], order: np.ndarray) -> int:
        outer, _, inner = self._graph.shape(parts[0])
        shape = outer, len(order), inner
        joined = self._apply(
            Op.CONCATENATION, parts, shape, make(schema.ConcatenationOptionsT, axis=1)
        )
        inputs = [joined, self._tensor(order)]
        return self._apply(Op.GATHER, inputs, shape, make(schema.GatherOptionsT, axis=1))

    def gather(self, values: np.ndarray, positions: int) -> int:
        inputs = [self._graph.constant(values), positions]
        shape = [*self._graph.shape(positions), *values.shape[1:]]
        return self._apply(Op.GATHER, inputs, shape, schema.GatherOptionsT())

    def reshape(self, values: int, shape: Sequence[int]) -> int:
        if self._graph.shape(values) == list(shape):
            return values
        return self._apply(Op.RESHAPE, [values, self._graph.integers(shape)], shape)

    def transpose(self, values: int, order: Sequence[int]) -> int:
        shape = [self._graph.shape(values)[axis] for axis in order]
        return self._apply(Op.TRANSPOSE, [values, self._graph.integers(order)], shape)

    def add(self, values: int, terms: Operand) -> int:
        inputs = [values, self._tensor(terms)]
        return self._apply(Op.ADD, inputs, self._graph.shape(values), schema.AddOptionsT())

    def multiply(self, values: int, factors: Operand) -> int:
        inputs = [values, self._tensor(factors)]
        return self._apply(Op.MUL, inputs, self._graph.shape(values), schema.MulOptionsT())

    def _tensor(self, operand: Operand) -> int:
        """An array becomes a float32 or int32 tensor, stored in as few bytes as it can be."""
        if not isinstance(operand, np.ndarray):
            return operand
        # Broadcasting puts back any leading axes of size 1.
        values = operand.reshape([*itertools.dropwhile(lambda n: n == 1, operand.shape)] or [1])
        if values.dtype.kind == "f":
            return self._graph.constant(values)
        for dtype in np.uint8, np.int16:
            narrow = values.astype(dtype)
            if np.array_equal(narrow, values) and narrow.nbytes + _CAST_BYTES < 4 * values.size:
                # Weights of one shape need the same integers, and can share the CAST too.
                key = narrow.shape, narrow.tobytes()
                if key not in self._widened:
                    self._widened[key] = self._as_int32(self._graph.constant(narrow))
                return self._widened[key]
        return self._graph.integers(values)

    def _as_int32(self, values: int) -> int:
        return self._graph.apply(Op.CAST, [values], self._graph.shape(values), Type.INT32)

    def _apply(
        self, code: int, inputs: list[int], shape: Sequence[int], options: Any = None
    ) -> int:
        """Appends an operator whose result has the type of its first input."""
        return self._graph.apply(code, inputs, shape, self._graph.tensors[inputs[0]].type, options)
