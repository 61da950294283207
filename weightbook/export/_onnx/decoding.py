"""The ONNX operators that turn a packed codebook into a weight.

They read only constants, so ONNX Runtime computes them once, when it loads the file.
"""

from collections.abc import Sequence

import numpy as np
import onnx

from weightbook import _codebooks
from weightbook._base import packing
from weightbook._codebooks import Codebook
from weightbook.export._onnx.graph import CAST_BYTES, Graph, Operand
from weightbook.export._runtime import matrices
from weightbook.export._runtime.matrices import Matrix

# About what the nodes that decode a weight add to the file.
_OVERHEAD_BYTES = 600


class OnnxOps(_codebooks.GraphOps):
    """Each method appends nodes to a graph, and returns their result."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def decode(self, codebook: Codebook) -> str:
        return _codebooks.decode_in_graph(codebook, _codebooks.index_fields(codebook), self)

    def floats(self, matrix: Matrix) -> str:
        if not isinstance(matrix.content, Codebook):
            return self._graph.constant(matrix.values())
        values = self.decode(matrix.content)
        return values if matrix.factors is None else self.multiply(values, matrix.factors[:, None])

    def integers(self, grid: Matrix, zero_point: np.integer) -> str:
        """A grid's integers plus `zero_point`, in its type, from as few bytes as they take."""
        to, bits = onnx.helper.np_dtype_to_tensor_dtype(zero_point.dtype), grid.bits
        if bits < 8 and zero_point == 2 ** (bits - 1):
            field = packing.Field(0, bits, matrices.packed(grid.integers, bits, int(zero_point)))
            return self.unpack(field, grid.shape, to)
        values = grid.integers + np.float32(zero_point)
        book = _codebooks.find_codebook(values, [(0,)])
        if book is None or book.nbytes + _OVERHEAD_BYTES > values.size:
            return self._graph.constant(values.astype(zero_point.dtype))
        return self._graph.apply("Cast", [self.decode(book)], to=to)

    def unpack(
        self, field: packing.Field, shape: Sequence[int], to: int = onnx.TensorProto.INT32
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
        if isinstance(operand, str) or operand.dtype.kind not in "iu":
            return operand
        if 3 * operand.size > CAST_BYTES and operand.max() < 256:
            return self._graph.apply("Cast", [operand.astype(np.uint8)], to=onnx.TensorProto.INT32)
        return operand.astype(np.int32)
