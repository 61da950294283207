"""Turns the weights of an int8 file into the lookup tables of LiteRT Micro."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from weightbook import _codebooks, _isolated
from weightbook._codebooks import Codebook
from weightbook._isolated import MicroRunner
from weightbook.export._litert import rounding
from weightbook.export._litert.graph import Graph, Model, Op, Type, make

# The interpreter decodes a whole tensor into its arena before the op that uses it. So a larger
# weight is cut into parts of at most this many values.
_MAX_DECODED = 2**15
# The widest index that the interpreter takes.
_MAX_BITS = 7
# About what the DECODE op and its tensors add to the file.
_OVERHEAD_BYTES = 200
# In the header of a lookup table.
_AXIS_BYTE, _STRIDE_BYTE, _NO_AXIS = 5, 6, 0xF
# The interpreter's CONCATENATION takes no more inputs.
_MAX_PARTS = 10


def add_tables(path: str, codebooks: Sequence[Codebook]) -> None:
    """Rewrites the int8 file at `path`. `codebooks` are those of the Keras model."""
    model = Model(path)
    graph = model.graphs()[0]
    for operator in graph.take_operators():
        if _weight_of(graph, operator) is None:
            graph.subgraph.operators.append(operator)
        else:
            _share_one_table(graph, operator, codebooks)
            _append_in_parts(graph, operator)
    _strip(model)
    model.write(path)

    graph = Model(path).graphs()[0]  # Writing has renumbered the tensors.
    weights = {op.inputs[1] for op in graph.subgraph.operators if _weight_of(graph, op) is not None}
    if tables := [table for index in sorted(weights) for table in _best_table(graph, index)]:
        with _isolated.Child(_isolated.MicroCompressor) as compressor:
            compressor.call("compress", path, path, tables)
        _stay_on_shared_tables(path)


def _stay_on_shared_tables(path: str) -> None:
    """Sets the stride of each table that all channels share to 0.

    The interpreter moves on by the stride for each channel that has a scale. It would read past the
    end of a shared table, and be silently wrong.
    """
    model = Model(path)
    graph = model.graphs()[0]
    for operator in graph.subgraph.operators:
        for index in operator.inputs[1::2] if model.code_of(operator) == Op.CUSTOM else ():
            table = bytearray(model.flatbuffer.buffers[graph.tensors[index].buffer].data)
            if table[_AXIS_BYTE] >> 4 == _NO_AXIS:
                table[_STRIDE_BYTE] = 0
                graph.tensors[index].buffer = model.buffer(bytes(table))
    model.write(path)


def _weight_of(graph: Graph, operator: Any) -> np.ndarray | None:
    """The `[channels, columns]` integers of a product whose weight has a scale for each channel."""
    if graph.model.code_of(operator) not in (Op.FULLY_CONNECTED, Op.CONV_2D):
        return None
    values = graph.values(operator.inputs[1], "int8")
    if values is None or len(graph.tensors[operator.inputs[1]].quantization.scale) != len(values):
        return None
    return values.reshape(len(values), -1)


def _share_one_table(graph: Graph, operator: Any, codebooks: Sequence[Codebook]) -> None:
    """Gives the channels of a weight with one codebook the same integers, where they differ.

    The converter scales each channel by its own largest value, so each would need its own table.
    """
    integers, old = _weight_of(graph, operator), graph.tensors[operator.inputs[1]]
    assert integers is not None
    stored = integers * np.asarray(old.quantization.scale, float)[:, None]
    for book in codebooks:
        if book.centroids.size != book.centroids.shape[-1] or book.indices.size != stored.size:
            continue
        for indices in _as_matrices(book, stored.shape):
            counts = np.bincount(indices.ravel(), minlength=book.centroids.size)[None]
            centroids = book.centroids.astype(float).reshape(1, -1)
            # Each channel has a factor of its own, from its scale or from a BatchNorm.
            ours = centroids[0][indices]
            factors = (ours * stored).sum(1) / np.maximum(np.square(ours).sum(1), 1e-300)
            exact, steps = ours * factors[:, None], np.asarray(old.quantization.scale)[:, None]
            # `rounding` may have moved the largest centroid by a few steps.
            if factors.min() > 0 and (np.abs(exact - stored) <= 8 * steps).all():
                shared = rounding.search(centroids, counts)[0][0][indices]
                scales = rounding.best_scales(exact, shared, np.ones(1))
                _set_weight(graph, operator, shared, scales, slice(None))
                return


def _as_matrices(book: Codebook, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """The indices as a matrix of this shape, with their last axes or else their first as rows."""
    yield book.indices.reshape(shape[::-1]).T
    yield book.indices.reshape(shape)


def _set_weight(
    graph: Graph, operator: Any, integers: np.ndarray, scales: np.ndarray, rows: slice
) -> None:
    """Gives a product a new weight, which stands for these rows of its old one."""
    x, weight, bias = [*operator.inputs, -1][:3]
    shaped = integers.astype(np.int8).reshape(-1, *graph.shape(weight)[1:])
    operator.inputs = [x, _quantized(graph, shaped, scales), -1]
    if bias >= 0:  # Its scale must be the product of the input's and the weight's.
        old = graph.values(bias, "int32") * np.asarray(
            graph.tensors[bias].quantization.scale, float
        )
        scales = scales * graph.tensors[x].quantization.scale[0]
        values = np.rint(old[rows] / scales).clip(-(2**31), 2**31 - 1).astype(np.int32)
        operator.inputs[2] = _quantized(graph, values, scales)


def _quantized(graph: Graph, values: np.ndarray, scales: np.ndarray) -> int:
    index = graph.constant(values)
    # One zero point stands for all, which spares 8 bytes a channel.
    graph.tensors[index].quantization = make(
        schema.QuantizationParametersT, scale=scales.astype(np.float32), zeroPoint=[0]
    )
    return index


def _append_in_parts(graph: Graph, operator: Any) -> None:
    integers, (output,) = _weight_of(graph, operator), operator.outputs
    assert integers is not None
    scales = np.asarray(graph.tensors[operator.inputs[1]].quantization.scale)
    is_grouped = graph.shape(operator.inputs[0])[-1] != graph.shape(operator.inputs[1])[-1]
    is_grouped &= graph.model.code_of(operator) == Op.CONV_2D
    is_whole = is_grouped or not list(_best_table(graph, operator.inputs[1]))
    count = 1 if is_whole else min(math.ceil(integers.size / _MAX_DECODED), len(integers))
    step, parts = math.ceil(len(integers) / count), []
    for start in range(0, len(integers), step):
        rows, part = slice(start, start + step), copy.copy(operator)
        _set_weight(graph, part, integers[rows], scales[rows], rows)
        if count > 1:
            part.outputs = [graph.tensor_like(output)]
            graph.tensors[-1].shape = [*graph.shape(output)[:-1], len(scales[rows])]
        graph.subgraph.operators.append(part)
        parts += part.outputs
    if count > 1:
        _append_joined(graph, parts, output)


def _append_joined(graph: Graph, parts: list[int], output: int) -> None:
    while len(parts) > _MAX_PARTS:
        joined, first = graph.tensor_like(output), parts[:_MAX_PARTS]
        graph.tensors[joined].shape = [
            *graph.shape(output)[:-1],
            sum(graph.shape(p)[-1] for p in first),
        ]
        _append_joined(graph, first, joined)
        parts = [joined, *parts[_MAX_PARTS:]]
    options = make(schema.ConcatenationOptionsT, axis=len(graph.shape(output)) - 1)
    graph.subgraph.operators.append(
        graph.model.operator(Op.CONCATENATION, parts, [output], options)
    )


def _best_table(graph: Graph, index: int) -> Iterator[tuple[int, int, bool]]:
    """What `MicroCompressor` is to do with this tensor, if tables make it smaller."""
    values = graph.values(index, "int8")
    assert values is not None
    rows, options = np.sort(values.reshape(len(values), -1)), [(values.size, 8, False)]
    in_a_row = 1 + int(np.count_nonzero(np.diff(rows), 1).max())
    for by_channel, tables, k in (False, 1, len(np.unique(rows))), (True, len(rows), in_a_row):
        if (bits := _codebooks.index_bits(k)) <= _MAX_BITS:
            size = _codebooks.packed_size(values.size, bits) + tables * k + _OVERHEAD_BYTES
            options.append((size, bits, by_channel))
    _, bits, by_channel = min(options)
    if bits <= _MAX_BITS:
        yield index, bits, by_channel


def _strip(model: Model) -> None:
    """Takes out what the interpreter never reads, as it would take up flash."""
    # `compare` tells the runtime from this op's name, which a file without tables would lack.
    model.flatbuffer.metadata, model.flatbuffer.description = [], MicroRunner.OWN_OP
    for graph in model.graphs():
        for tensor in graph.tensors:
            tensor.name = tensor.shapeSignature = None
            if tensor.type == Type.FLOAT32:
                tensor.quantization = None
