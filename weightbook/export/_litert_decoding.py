"""The LiteRT operators that turn a packed codebook into a weight."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from weightbook import _codebooks
from weightbook._codebooks import Codebook, Grouping, split_shape
from weightbook.export import _grouped
from weightbook.export._litert_graph import Graph, Op, Type, make
from weightbook.export._litert_matching import Factored


def decode(graph: Graph, factored: Factored, shape: Sequence[int]) -> int:
    """Appends the operators, and returns the tensor of this shape that they make."""
    codebook, order = factored.codebook, factored.order
    if codebook.grouping is None:
        weight = _plain(graph, codebook)
    else:
        weight = _in_groups(graph, codebook, codebook.grouping)
    if order is not None:
        own = codebook.indices.shape
        inputs = [_reshape(graph, weight, own), _integers(graph, *order)]
        weight = graph.apply(Op.TRANSPOSE, inputs, [own[a] for a in order], Type.FLOAT32)
        weight = _reshape(graph, weight, shape)
    if factored.scales is not None:
        weight = _multiply(graph, weight, graph.constant(factored.scales))
    return weight


def _plain(graph: Graph, codebook: Codebook) -> int:
    positions = _indices(graph, codebook.indices, codebook.bits)
    if codebook.axis is not None:
        starts = np.arange(0, codebook.centroids.size, codebook.centroids.shape[-1], dtype=np.int32)
        along, _ = split_shape(codebook.indices.shape, codebook.axis)
        positions = _add(graph, positions, graph.constant(starts.reshape(along)))
    return _look_up(graph, codebook.centroids.reshape(-1), positions)


def _in_groups(graph: Graph, codebook: Codebook, grouping: Grouping) -> int:
    outer, _, inner = layout = _codebooks.layout(codebook.indices.shape, codebook.axis)
    parts = [_indices(graph, part, bits) for bits, part in _grouped.split_indices(codebook)]
    positions = parts[0]
    if len(parts) > 1:
        joined = make(schema.ConcatenationOptionsT, axis=1)
        positions = graph.apply(Op.CONCATENATION, parts, layout, Type.INT32, joined)
        inputs = [positions, _narrow(graph, _grouped.original_order(grouping))]
        gathered = make(schema.GatherOptionsT, axis=1)
        positions = graph.apply(Op.GATHER, inputs, layout, Type.INT32, gathered)
    positions = _add(graph, positions, _narrow(graph, _grouped.first_centroids(grouping)[:, None]))
    weight = _look_up(graph, codebook.centroids[grouping.used()], positions)
    weight = _multiply(graph, weight, graph.constant(grouping.scales.astype(np.float32)[:, None]))
    if grouping.columns is None:
        return weight
    scales, offsets = map(graph.constant, grouping.columns.reshape(2, outer, 1, inner))
    return _add(graph, _multiply(graph, weight, scales), offsets)


def _indices(graph: Graph, indices: np.ndarray, bits: int) -> int:
    terms = [
        _field(graph, *field, indices.shape) for field in _codebooks.split_fields(indices, bits)
    ]
    return functools.reduce(functools.partial(_add, graph), terms)


def _field(graph: Graph, shift: int, width: int, packed: np.ndarray, shape: Sequence[int]) -> int:
    """Unpacks some bits of each index, by looking each byte up in a table of its contents."""
    size, unpacked = math.prod(shape), [packed.size, 8 // width]
    field = graph.apply(Op.CAST, [graph.constant(packed)], packed.shape, Type.INT32)
    if width < 8:
        contents = (np.arange(256)[:, None] >> np.arange(0, 8, width)) % 2**width
        inputs = [graph.constant(contents.astype(np.uint8)), field]
        field = graph.apply(Op.GATHER, inputs, unpacked, Type.UINT8, schema.GatherOptionsT())
        field = graph.apply(Op.CAST, [field], unpacked, Type.INT32)
    if (padded := math.prod(unpacked)) != size:
        field = _reshape(graph, field, [padded])
        inputs = [field, _integers(graph, 0), _integers(graph, size)]
        field = graph.apply(Op.SLICE, inputs, [size], Type.INT32)
    field = _reshape(graph, field, shape)
    if not shift:
        return field
    return _multiply(graph, field, _integers(graph, 2**shift))


def _look_up(graph: Graph, table: np.ndarray, positions: int) -> int:
    inputs, shape = [graph.constant(table), positions], graph.tensors[positions].shape
    return graph.apply(Op.GATHER, inputs, shape, Type.FLOAT32, schema.GatherOptionsT())


def _add(graph: Graph, first: int, second: int) -> int:
    like = graph.tensors[first]
    return graph.apply(Op.ADD, [first, second], like.shape, like.type, schema.AddOptionsT())


def _multiply(graph: Graph, first: int, second: int) -> int:
    like = graph.tensors[first]
    return graph.apply(Op.MUL, [first, second], like.shape, like.type, schema.MulOptionsT())


def _reshape(graph: Graph, tensor: int, shape: Sequence[int]) -> int:
    inputs = [tensor, _integers(graph, *shape)]
    return graph.apply(Op.RESHAPE, inputs, shape, graph.tensors[tensor].type)


def _integers(graph: Graph, *values: int) -> int:
    return graph.constant(np.array(values, np.int32))


def _narrow(graph: Graph, values: np.ndarray) -> int:
    """An int32 tensor that is stored in the narrowest type that holds it."""
    dtype = next(t for t in ("uint8", "int16", "int32") if values.max() <= np.iinfo(t).max)
    return graph.apply(Op.CAST, [graph.constant(values.astype(dtype))], values.shape, Type.INT32)
