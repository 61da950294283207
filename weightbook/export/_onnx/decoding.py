"""The ONNX operators that turn a packed codebook into a weight.

They read only constants, so ONNX Runtime computes them once, when it loads the file.
"""

from collections.abc import Sequence

import numpy as np
import onnx

from weightbook import _codebooks
from weightbook._codebooks import Codebook
from weightbook.export._onnx.graph import CAST_BYTES, Graph, Operand
from weightbook.export._runtime.source import widened

# About what the nodes that decode a weight add to the file.
OVERHEAD_BYTES = 600


class OnnxOps(_codebooks.GraphOps):
    """Each method appends nodes to a graph, and returns their result."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def decode(self, codebook: Codebook, name: str = "") -> str:
        """Makes the weight's values, as the tensor `name` if that is given."""
        values = _codebooks.decode_in_graph(codebook, _codebooks.index_fields(codebook), self)
        return self._graph.apply("Identity", [values], name)

    def unpack(
        self, field: _codebooks.Field, shape: Sequence[int], to: int = onnx.TensorProto.INT32
    ) -> str:
        numbers = self._graph.constant(field.packed)
        if field.width < 8:
            shifts = np.arange(0, 8, field.width, dtype=np.uint8)
            column = self.reshape(numbers, [-1, 1])
            numbers = self._graph.apply("BitShift", [column, shifts], direction="RIGHT")
            numbers = self._graph.apply("Mod", [numbers, np.array(2**field.width, np.uint8)])
            if field.packed.size * len(shifts) != (size := np.prod(shape, dtype=np.int64)):
                bounds = np.zeros(1, np.int64), size.reshape(1)  # The last byte has spare bits.
                numbers = self._graph.apply("Slice", [self.reshape(numbers, [-1]), *bounds])
        return self._graph.apply("Cast", [self.reshape(numbers, shape)], to=to)

    def join_channels(self, parts: list[str], order: np.ndarray) -> str:
        joined = self._graph.apply("Concat", parts, axis=1)
        return self._graph.apply("Gather", [joined, self._tensor(order)], axis=1)

    def gather(self, values: Operand, positions: str) -> str:
        return self._graph.apply("Gather", [self._tensor(values), positions])

    def reshape(self, values: Operand, shape: Sequence[int]) -> str:
        return self._graph.reshape(values, shape)

    def add(self, values: str, terms: Operand) -> str:
        return self._graph.apply("Add", [values, self._tensor(terms)])

    def multiply(self, values: str, factors: Operand) -> str:
        return self._graph.apply("Mul", [values, self._tensor(factors)])

    def arange(self, stop: int, step: int) -> str:
        return self._graph.apply("Range", [np.array(n, np.int32) for n in (0, stop, step)])

    def _tensor(self, operand: Operand) -> Operand:
        """An array of integers becomes int32, and is stored in bytes if they hold it."""
        if isinstance(operand, str):
            return operand
        if operand.dtype.kind not in "iu":
            return operand.astype(widened(operand.dtype.name), copy=False)
        if 3 * operand.size > CAST_BYTES and operand.max() < 256:
            return self._graph.apply("Cast", [operand.astype(np.uint8)], to=onnx.TensorProto.INT32)
        return operand.astype(np.int32)
