"""Turns the int8 weights of a file into the lookup tables of LiteRT Micro."""

import dataclasses
import math

import numpy as np

from weightbook import _isolated
from weightbook._base import packing
from weightbook.export._litert import flatbuffer, micro_ops
from weightbook.export._litert.graph import Graph, Node, Rounding, Tensor

# The interpreter decodes a whole tensor into its arena before the op that uses it. So a larger
# weight is cut into parts of at most this many values.
_MAX_DECODED = 2**15
# The widest index that the interpreter takes.
_MAX_BITS = 7
# About what the DECODE op and its tensors add to the file.
_OVERHEAD_BYTES = 200
# In the header of a lookup table.
_AXIS_BYTE, _STRIDE_BYTE, _NO_AXIS = 5, 6, 0xF


def write(graphs: list[Graph], path: str) -> None:
    graph = graphs[0]
    for node in graph.take_nodes():
        _append_in_parts(graph, node)
    flatbuffer.write(graphs, path, is_for_micro=True)
    numbers = {x: i for i, x in enumerate(graph.tensors())}
    found = {
        numbers[node.inputs[1]]: _best_table(node) for node in graph.nodes if _has_weight(node)
    }
    if tables := [(number, *table) for number, table in found.items() if table]:
        with _isolated.Child(_isolated.MicroCompressor) as compressor:
            compressor.call("compress", path, tables)
        _stay_on_shared_tables(graphs := flatbuffer.read(path))
        flatbuffer.write(graphs, path, is_for_micro=True)


def _stay_on_shared_tables(graphs: list[Graph]) -> None:
    """Sets the stride of each table that all channels share to 0.

    The interpreter moves on by the stride for each channel that has a scale. It would read past the
    end of a shared table, and be silently wrong.
    """
    for table in (x for node in graphs[0].nodes if node.custom for x in node.inputs[1::2]):
        table.data = table.data.view(np.uint8).ravel().copy()
        if table.data[_AXIS_BYTE] >> 4 == _NO_AXIS:
            table.data[_STRIDE_BYTE] = 0


def _has_weight(node: Node) -> bool:
    is_product = node.op in ("FULLY_CONNECTED", "CONV_2D")
    return is_product and node.inputs[1].dtype == "INT8" and node.inputs[1].data is not None


def _append_in_parts(graph: Graph, node: Node) -> None:
    if not _has_weight(node) or not _best_table(node) or _is_grouped(node):
        graph.nodes.append(node)
        return
    (x, weight, bias), (output,) = node.inputs, node.outputs
    channels = weight.shape[0]
    step = math.ceil(channels / min(math.ceil(weight.data.size / _MAX_DECODED), channels))
    if step == channels:
        graph.nodes.append(node)
        return
    parts = []
    for rows in (slice(start, start + step) for start in range(0, channels, step)):
        inputs = [x, _rows_of(weight, rows), bias and _rows_of(bias, rows)]
        parts.append(output.like(shape=[*(output.shape or ())[:-1], len(weight.data[rows])]))
        graph.nodes.append(dataclasses.replace(node, inputs=inputs, outputs=parts[-1:]))
    micro_ops.concatenate(graph, parts, len(output.shape or ()) - 1, output)


def _is_grouped(node: Node) -> bool:
    return node.op == "CONV_2D" and node.inputs[0].shape[-1] != node.inputs[1].shape[-1]


def _rows_of(tensor: Tensor, rows: slice) -> Tensor:
    assert tensor.data is not None and tensor.rounding
    scales = tensor.rounding.scales
    return Tensor.of(tensor.data[rows], Rounding(scales[rows] if len(scales) > 1 else scales))


def _best_table(node: Node) -> tuple[int, bool] | None:
    """The bits of an index, and whether each channel has a table, if tables make it smaller."""
    weight = node.inputs[1]
    values, options = weight.data, [(weight.data.size, 8, False)]
    rows = np.sort(values.reshape(len(values), -1))
    layouts = [(False, 1, len(np.unique(rows)))]
    if len(weight.rounding.scales) > 1:
        layouts.append((True, len(rows), 1 + int(np.count_nonzero(np.diff(rows), 1).max())))
    for by_channel, tables, k in layouts:
        if (bits := packing.index_bits(k)) <= _MAX_BITS:
            size = packing.packed_size(values.size, bits) + tables * k + _OVERHEAD_BYTES
            options.append((size, bits, by_channel))
    _, bits, by_channel = min(options)
    return (bits, by_channel) if bits <= _MAX_BITS else None
