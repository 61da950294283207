"""Gives the products and lookups of an ONNX graph the kernels that suit their weights."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from weightbook._codebooks import Codebook, Field, GridMatrix
from weightbook.export._onnx import decoding, patches
from weightbook.export._onnx.graph import RUNTIME_DOMAIN, Graph, attributes_of
from weightbook.export._onnx.layouts import Layouts
from weightbook.export._runtime.grids import Finder
from weightbook.export._runtime.writing import TOO_COARSE, Uses

# The blocks that the fast kernels take. A grid with a scale for each channel repeats that scale.
_BLOCK_SIZES = 128, 64, 32, 16
# MatMulNBits's `accuracy_level`: whether it rounds its inputs to 8 bits, or computes in floats.
_IN_INTEGERS, _IN_FLOATS = 4, 1
# The float convolution is fast, and patches must be copied. As a product of integers, only a
# convolution with this many filters, and values in each of them, gains more than that costs.
_MIN_FILTERS, _MIN_PATCH_SIZE = 256, 1024


def use_integers(
    graph: Graph, codebooks: Mapping[str, Codebook], finder: Finder, floats: set[str]
) -> Uses:
    """`codebooks` are those of the tensors with these names. The grids in `floats` keep floats."""
    rewriter = _Rewriter(graph, codebooks, finder, floats)
    for node in graph.take_nodes():
        rewriter.add(node)
    return rewriter.uses


class _Rewriter:
    """Builds the graph again, node by node."""

    def __init__(
        self, graph: Graph, codebooks: Mapping[str, Codebook], finder: Finder, floats: set[str]
    ) -> None:
        self._graph, self._finder, self._floats, self.uses = graph, finder, floats, Uses()
        self._weights = Layouts(graph, codebooks)

    def add(self, node: Any) -> None:
        replace = {
            "Conv": self._convolution,
            "Einsum": self._einsum,
            "Gather": self._gather,
            "Gemm": self._product,
            "MatMul": self._product,
        }.get(node.op_type)
        if result := replace and replace(node, attributes_of(node)):
            self._graph.apply("Identity", [result], node.output[0])
        else:
            self._graph.nodes.append(node)
            self._weights.follow(node)

    def _einsum(self, node: Any, attributes: dict[str, Any]) -> str | None:
        """As a MatMul, if it sums over the last axes of an input and appends those of a weight.

        That is far faster also in floats, as the runtime prepares a MatMul's weight only once.
        """
        graph, equation = self._graph, attributes["equation"].decode().replace(" ", "")
        if not (found := re.fullmatch(r"([\w.]*)(\w+),(\w+)->\1(\w+)", equation)):
            return None
        x, weight = node.input
        values = self._weights[weight]() if weight in self._weights else graph.values(weight)
        # The first group is greedy, so it has every axis that the input and the output share.
        kept, summed, letters, added = found.groups()
        if values is None or sorted(letters) != sorted({*summed, *added}) or {*summed} & {*added}:
            return None
        if "." in kept and len(summed + added) > 2:
            return None
        sizes = dict(zip(letters, values.shape, strict=True))
        depth, width = (math.prod(map(sizes.__getitem__, part)) for part in (summed, added))
        matrix = graph.apply("Transpose", [weight], perm=list(map(letters.index, summed + added)))
        self._weights.follow(graph.nodes[-1])
        matrix = graph.reshape(matrix, [depth, width])
        self._weights.follow(graph.nodes[-1])
        same = [0] * len(kept)  # In a Reshape, 0 keeps the size of an axis.
        y = graph.apply("MatMul", [graph.reshape(x, [*same, depth]) if summed[1:] else x, matrix])
        self.add(graph.nodes.pop())
        return graph.reshape(y, [*same, *map(sizes.__getitem__, added)]) if added[1:] else y

    def _product(self, node: Any, attributes: dict[str, Any]) -> str | None:
        graph, (x, weight, *bias) = self._graph, node.input
        usual = {"alpha": 1, "beta": 1, "transA": 0}
        if weight not in self._weights or any(attributes.get(k, v) != v for k, v in usual.items()):
            return None
        values = self._weights[weight]()
        match = values.ndim == 2 and self._finder.find(
            values if attributes.get("transB") else values.T
        )
        if not match or match.rows is not None:
            return None
        grid, is_coarse = match.grid, match.key in self._floats
        if is_coarse:
            self.uses.slow[match.key] = TOO_COARSE
        else:
            self.uses.rounding.add(match.key)
        if grid.columns is not None:
            bias.append(graph.apply("MatMul", [x, grid.columns[1][:, None]]))
            x = graph.apply("Mul", [x, grid.columns[0]])
        data, scales, block_size = self._blocks(grid)
        (channels, columns), block_bytes = grid.integers.shape, block_size * grid.bits // 8
        y = graph.apply(
            "MatMulNBits",
            [x, graph.reshape(data, [channels, -1, block_bytes]), scales],
            domain=RUNTIME_DOMAIN,
            K=columns,
            N=channels,
            bits=grid.bits,
            block_size=block_size,
            accuracy_level=_IN_FLOATS if is_coarse else _IN_INTEGERS,
        )
        for term in bias:
            y = graph.apply("Add", [y, term])
        return y

    def _convolution(self, node: Any, attributes: dict[str, Any]) -> str | None:
        graph, (x, weight, *bias) = self._graph, node.input
        if weight not in self._weights or attributes.get("group", 1) != 1:
            return None
        values = self._weights[weight]()
        if values.ndim != 4 or len(values) < _MIN_FILTERS or values[0].size < _MIN_PATCH_SIZE:
            return None
        match = self._finder.find(values.transpose(0, 2, 3, 1).reshape(len(values), -1))
        if not match or match.rows is not None or match.key in self._floats:
            return None
        grid = match.grid
        # With so many patches, the kernel for blocks is no faster than floats. The kernel for
        # channels adds pairs of products in 16 bits on some processors, which 8 bits overflow.
        if grid.block_size or grid.bits == 8 or grid.columns is not None:
            return None
        if (rows := patches.extract(graph, x, values.shape[2:], attributes)) is None:
            return None
        self.uses.rounding.add(match.key)
        zero = 2 ** (grid.bits - 1)
        flat = dataclasses.replace(grid, integers=grid.integers.T.reshape(1, -1))
        field = Field(0, grid.bits, flat.packed(8 // grid.bits, offset=zero)[0])
        matrix = decoding.OnnxOps(graph).unpack(field, grid.integers.T.shape, onnx.TensorProto.INT8)
        y = graph.apply(
            "DynamicQuantizeMatMul",
            [rows, matrix, grid.scales[:, 0], np.array(zero, np.int8), *bias],
            domain=RUNTIME_DOMAIN,
        )
        return graph.apply("Transpose", [y], perm=[0, 3, 1, 2])

    def _gather(self, node: Any, attributes: dict[str, Any]) -> str | None:
        graph, (table, ids) = self._graph, node.input
        if table not in self._weights or attributes.get("axis", 0):
            return None
        values = self._weights[table]()
        if not (match := values.ndim == 2 and self._finder.find(values)) or match.rows is not None:
            return None
        grid = match.grid
        data, scales, block_size = self._blocks(grid)
        rows = graph.apply(
            "GatherBlockQuantized",
            [data, ids, scales],
            domain=RUNTIME_DOMAIN,
            bits=grid.bits,
            block_size=block_size,
        )
        if (columns := grid.integers.shape[1]) % block_size:
            rows = graph.apply("Slice", [rows, *np.array([[0], [columns], [-1]], np.int64)])
        if grid.columns is not None:
            rows = graph.apply(
                "Add", [graph.apply("Mul", [rows, grid.columns[0]]), grid.columns[1]]
            )
        return rows

    def _blocks(self, grid: GridMatrix) -> tuple[str, str, int]:
        """The bytes of each row, the scale of each block, and the size of a block."""
        graph, (channels, columns) = self._graph, grid.integers.shape
        size = grid.block_size or next((n for n in _BLOCK_SIZES if not columns % n), 16)
        data = graph.constant(grid.packed(size, offset=2 ** (grid.bits - 1)))
        shape = np.array([channels, math.ceil(columns / size)], np.int64)
        return data, graph.apply("Expand", [grid.scales, shape]), size
