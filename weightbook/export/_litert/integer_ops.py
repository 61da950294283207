"""Replaces the float ops of a converted model by ones that compute with a grid's integers.

XNNPACK, LiteRT's fast backend, prepares only constant weights. It takes a grid as it is, and rounds
each input of the product to 8 bits as it runs.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from weightbook._codebooks import GridMatrix
from weightbook.export._litert import patches
from weightbook.export._litert.graph import (
    PER_CHANNEL_VERSIONS,
    Graph,
    Model,
    Op,
    Type,
    make,
    name_of,
    symmetric,
)
from weightbook.export._runtime.grids import Finder, Match
from weightbook.export._runtime.writing import TOO_COARSE, Uses

_TYPES = {2: Type.INT2, 4: Type.INT4, 8: Type.INT8}
# The integer kernels pad an image's channels to this many. With fewer, as in a photograph, floats
# are several times faster.
_MIN_INPUT_CHANNELS = 8


def use_integers(model: Model, finder: Finder, floats: set[str]) -> Uses:
    """The products of the weights in `floats` are left as they are."""
    uses = Uses()
    for graph in model.graphs():
        _Rewriter(graph, finder, floats, uses).run()
    return uses


class _Rewriter:
    """Each method appends operators to the graph, and returns the index of their result."""

    def __init__(self, graph: Graph, finder: Finder, floats: set[str], uses: Uses) -> None:
        self._graph, self._finder, self._floats, self._uses = graph, finder, floats, uses
        self._matches: dict[tuple[Any, ...], Match | None] = {}
        self._tensors: dict[tuple[Any, ...], int] = {}

    def run(self) -> None:
        graph = self._graph
        for operator in graph.take_operators():
            if self._replace(operator):
                graph.subgraph.operators[-1].outputs = operator.outputs
            else:
                inputs = [self._as_floats(index, operator) for index in operator.inputs or []]
                operator.inputs = inputs
                graph.subgraph.operators.append(operator)

    def _replace(self, operator: Any) -> bool:
        """Appends what computes the operator's result from integers, if anything can."""
        code, options = self._graph.model.code_of(operator), operator.builtinOptions
        if code == Op.GATHER and options.axis == options.batchDims == 0:
            match = self._match(operator.inputs[0])
            if match is None or match.rows is not None:
                return False
            self._look_up(match.grid, *operator.inputs, *operator.outputs)
            return True
        if code not in (Op.FULLY_CONNECTED, Op.CONV_2D):
            return False
        x, weight, bias = [*operator.inputs, -1][:3]  # -1 stands for no bias.
        if (match := self._match(weight)) is None or match.key in self._floats:
            return False
        shape, kernel = self._graph.shape(operator.outputs[0]), self._graph.shape(weight)
        activation = options.fusedActivationFunction
        if code == Op.FULLY_CONNECTED:
            if self._graph.shape(x)[-1] != kernel[-1]:  # The op flattens its input.
                x = self._reshape(x, [-1, kernel[-1]])
            self._product(x, match, bias, activation, shape, options.keepNumDims)
        elif self._graph.shape(x)[-1] != kernel[-1]:  # Its channels are in groups.
            return False
        elif match.grid.bits == 8 and match.rows is None and match.grid.columns is None:
            filters = self._weight(match.grid, kernel)
            if in_floats := kernel[-1] < _MIN_INPUT_CHANNELS:  # XNNPACK does this only once.
                filters = self._apply(Op.DEQUANTIZE, [filters], kernel)
            self._apply(Op.CONV_2D, [x, filters, bias], shape, copy.copy(options))
            if in_floats:
                return True
        elif (rows := patches.extract(self._graph, x, kernel, options, shape)) is not None:
            # Below 8 bits, CONV_2D is slow at best. With blocks or 2 bits, it is silently wrong.
            self._product(rows, match, bias, activation, shape, keeps_axes=True)
        else:
            return False
        self._uses.rounding.add(match.key)
        return True

    def _product(
        self, x: int, match: Match, bias: int, activation: int, shape: list[int], keeps_axes: bool
    ) -> int:
        """`activation(x @ matrix.T + bias)`. What the integers cannot hold goes around them."""
        graph, grid = self._graph, match.grid

        def multiply(x: int, weight: int, bias: int = -1, activation: int = 0) -> int:
            options = make(
                schema.FullyConnectedOptionsT,
                fusedActivationFunction=activation,
                keepNumDims=keeps_axes,
                asymmetricQuantizeInputs=graph.tensors[weight].type != Type.FLOAT32,
            )
            result = [*shape[:-1], graph.shape(weight)[0]]
            return self._apply(Op.FULLY_CONNECTED, [x, weight, bias], result, options)

        scaled, offsets = x, None
        if grid.columns is not None:
            scaled = self._elementwise(Op.MUL, x, graph.constant(grid.columns[0]))
            if grid.columns[1].any():
                offsets = multiply(x, graph.constant(grid.columns[1:]))
        weight = self._weight(grid)
        if spare := graph.shape(weight)[1] - grid.integers.shape[1]:
            scaled = patches.pad(graph, scaled, {len(graph.shape(x)) - 1: (0, spare)})
        if offsets is None and match.rows is None:
            return multiply(scaled, weight, bias, activation)
        y = multiply(scaled, weight)
        steps = [] if offsets is None else [(Op.ADD, offsets)]
        steps += [] if match.rows is None else [(Op.MUL, graph.constant(match.rows))]
        steps += [] if bias < 0 else [(Op.ADD, bias)]
        for i, (code, operand) in enumerate(steps, 1):
            y = self._elementwise(code, y, operand, activation if i == len(steps) else 0)
        return y

    def _look_up(self, grid: GridMatrix, table: int, ids: int, output: int) -> int:
        """GATHER would copy the table as floats. EMBEDDING_LOOKUP decodes only the rows."""
        graph, weight, flat = self._graph, self._weight(grid), ids
        if graph.tensors[ids].type != Type.INT32:
            flat = graph.apply(Op.CAST, [ids], graph.shape(ids), Type.INT32)
        flat = self._reshape(flat, [-1])
        (count,), width = graph.shape(flat), grid.integers.shape[1]
        rows = self._apply(Op.EMBEDDING_LOOKUP, [flat, weight], [count, graph.shape(weight)[1]])
        if graph.shape(weight)[1] != width:
            # With SLICE, older versions of XNNPACK would fix the number of rows.
            bounds = map(graph.integers, ([0, 0], [0, width], [1, 1]))
            all_rows = make(schema.StridedSliceOptionsT, endMask=1)
            rows = self._apply(Op.STRIDED_SLICE, [rows, *bounds], [count, width], all_rows)
        if grid.columns is not None:
            rows = self._elementwise(Op.MUL, rows, graph.constant(grid.columns[0]))
            rows = self._elementwise(Op.ADD, rows, graph.constant(grid.columns[1]))
        if graph.open_shape(output).count(-1) <= 1:
            return self._reshape(rows, graph.open_shape(output))
        rank, as_int32 = len(graph.shape(ids)), make(schema.ShapeOptionsT, outType=Type.INT32)
        parts = [
            graph.apply(Op.SHAPE, [ids], [rank], Type.INT32, as_int32),
            graph.integers(graph.shape(table)[1:]),
        ]
        length, joining = [len(graph.shape(output))], schema.ConcatenationOptionsT()
        shape = graph.apply(Op.CONCATENATION, parts, length, Type.INT32, joining)
        return self._apply(Op.RESHAPE, [rows, shape], graph.shape(output))

    def _as_floats(self, index: int, user: Any) -> int:
        """What to give an op that has no integer kernel in place of this input."""
        graph = self._graph
        if index < 0 or graph.values(index) is None or len(shape := graph.shape(index)) < 2:
            return index
        for axis in 0, len(shape) - 1:
            if match := self._match(index, axis):
                break
        else:
            return index
        grid, name = match.grid, name_of(graph.model.code_of(user))
        is_coarse = match.key in self._floats
        self._uses.slow[match.key] = (
            TOO_COARSE if is_coarse else f"no integer kernel for its {name}"
        )
        if grid.block_size or grid.columns is not None or match.rows is not None:
            return index  # DEQUANTIZE cannot do these, and `packing` will.
        if (key := ("floats", index)) not in self._tensors:
            weight = self._weight(grid, shape, axis)
            self._tensors[key] = self._apply(Op.DEQUANTIZE, [weight], shape)
        return self._tensors[key]

    def _match(self, index: int, axis: int = 0) -> Match | None:
        """The grid of a constant whose channels are on this axis."""
        values = self._graph.values(index)
        if values is None or values.ndim < 2:
            return None
        key = self._graph.tensors[index].buffer, values.shape, axis
        if key not in self._matches:
            matrix = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
            self._matches[key] = self._finder.find(matrix)
        return self._matches[key]

    def _weight(self, grid: GridMatrix, shape: Sequence[int] = (), axis: int = 0) -> int:
        """The grid's tensor: in this shape, or else as a matrix whose rows start on whole bytes."""
        graph, scales, per_byte = self._graph, grid.scales, 8 // grid.bits
        if shape:
            integers = grid.integers.T if axis else grid.integers
            data = GridMatrix(grid.bits, integers.reshape(1, -1), scales, 0, None).packed(per_byte)
        else:
            data = grid.packed(per_byte)
            shape = len(data), data.shape[1] * per_byte
        buffer = graph.model.buffer(data.tobytes())
        key = buffer, tuple(shape), axis, scales.tobytes()
        if key in self._tensors:  # A tied embedding is both looked up and multiplied with.
            return self._tensors[key]
        if grid.block_size:
            halves = graph.constant(scales.astype(np.float16))
            blocks = make(
                schema.BlockwiseQuantizationT,
                scales=halves,
                zeroPoints=-1,
                blockSize=grid.block_size,
            )
            quantization = make(
                schema.QuantizationParametersT,
                quantizedDimension=axis,
                details=blocks,
                detailsType=schema.QuantizationDetails.BlockwiseQuantization,
            )
        else:
            quantization = symmetric(scales[:, 0], axis)
        self._tensors[key] = index = graph.tensor(shape, _TYPES[grid.bits], buffer)
        graph.tensors[index].quantization = quantization
        return index

    def _reshape(self, x: int, shape: list[int]) -> int:
        graph = self._graph
        open_size = math.prod(graph.shape(x)) // abs(math.prod(shape))
        sizes = [max(open_size, 1) if n < 0 else n for n in shape]
        return graph.apply(Op.RESHAPE, [x, graph.integers(shape)], sizes, graph.tensors[x].type)

    def _elementwise(self, code: int, x: int, operand: int, activation: int = 0) -> int:
        cls = schema.MulOptionsT if code == Op.MUL else schema.AddOptionsT
        options = make(cls, fusedActivationFunction=activation)
        return self._apply(code, [x, operand], self._graph.shape(x), options)

    def _apply(self, code: int, inputs: list[int], shape: list[int], options: Any = None) -> int:
        version = PER_CHANNEL_VERSIONS.get(code, 1)
        return self._graph.apply(code, inputs, shape, Type.FLOAT32, options, version)
