"""Replaces the float constants of a converted LiteRT model by packed ones.

The converter would fold any decoding back into floats, so this runs after it. The first
inference decodes each weight into a variable, and later ones only read those.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from weightbook._codebooks import Codebook
from weightbook.export._litert import decoding, matching
from weightbook.export._litert.graph import Graph, Model, Op, Type, make

# About what the operators and tensors that decode a weight add to the file.
_OVERHEAD_BYTES = 2048


def pack(model: Model, codebooks: Sequence[Codebook]) -> None:
    """Packs each constant that has a codebook. `codebooks` are those of the Keras model."""
    graphs = model.graphs()
    decoder, decoder_index = model.add_graph("weightbook_decode")
    ops = decoding.LiteRTOps(decoder)
    # The name of the variable that replaces each constant, or None if the constant stays.
    variables: dict[tuple[Any, ...], str | None] = {}
    for graph in graphs:
        packed, matrices = {}, _matrices(graph)
        used = {index for op in graph.subgraph.operators or [] for index in op.inputs or []}
        for index, tensor in enumerate(list(graph.tensors)):
            values = graph.values(index)
            if values is None or index not in used or index in graph.subgraph.outputs:
                continue
            values = values.reshape(len(values), -1) if index in matrices else values
            constant = tensor.buffer, values.shape  # Several tensors may share a buffer.
            if constant not in variables:
                name, found = f"weightbook_{len(variables)}", _match_if_smaller(values, codebooks)
                variables[constant] = name if found else None
                if found:
                    _assign_variable(decoder, name, ops.decode(found, values.shape))
            if variable := variables[constant]:
                packed[index] = variable
                tensor.buffer, tensor.shape, tensor.shapeSignature = 0, list(values.shape), None
        _read_variables(graph, packed, matrices & set(packed))
    if not any(variables.values()):
        model.flatbuffer.subgraphs.pop(decoder_index)
        return
    once = make(schema.CallOnceOptionsT, initSubgraphIndex=decoder_index)
    graphs[0].subgraph.operators.insert(0, model.operator(Op.CALL_ONCE, [], [], once))


def _match_if_smaller(values: np.ndarray, known: Sequence[Codebook]) -> matching.Match | None:
    found = matching.match(values, known) if values.nbytes > _OVERHEAD_BYTES else None
    return found if found and found.nbytes + _OVERHEAD_BYTES < values.nbytes else None


def _assign_variable(graph: Graph, name: str, values: int) -> None:
    assign = graph.model.operator(Op.ASSIGN_VARIABLE, [_handle(graph, name), values], [])
    graph.subgraph.operators.append(assign)


def _handle(graph: Graph, name: str) -> int:
    options = make(schema.VarHandleOptionsT, container="", sharedName=name)
    return graph.apply(Op.VAR_HANDLE, [], [], Type.RESOURCE, options)


def _read_variables(graph: Graph, packed: dict[int, str], matrices: set[int]) -> None:
    """Reads each packed weight just before its first use, so that they can share memory."""
    unread = dict(packed)
    for operator in graph.take_operators():
        for index in operator.inputs or []:
            if index in unread:
                handle = _handle(graph, unread.pop(index))
                read = graph.model.operator(Op.READ_VARIABLE, [handle], [index])
                graph.subgraph.operators.append(read)
        if matrices.intersection(operator.inputs or []):
            _append_as_matmul(graph, operator)
        else:
            graph.subgraph.operators.append(operator)


def _matrices(graph: Graph) -> set[int]:
    """The tensors that are used only as the weight of a product."""
    weights: set[int] = set()
    others: set[int] = set()
    for operator in graph.subgraph.operators or []:
        for position, index in enumerate(operator.inputs or []):
            (weights if position == 1 and _is_product(graph, operator) else others).add(index)
    return weights - others


def _is_product(graph: Graph, operator: Any) -> bool:
    """Whether the operator multiplies the last axis of its input by a matrix."""
    code, options = graph.model.code_of(operator), operator.builtinOptions
    if code not in (Op.FULLY_CONNECTED, Op.CONV_2D):
        return False
    shape, weight = (graph.tensors[index].shape for index in operator.inputs[:2])
    if not 2 <= len(shape or ()) <= 5 or shape[-1] != weight[-1]:
        return False
    if code == Op.FULLY_CONNECTED:
        return options.keepNumDims or len(shape) == 2
    return weight[1:3] == [1, 1] and options.strideH == options.strideW == 1


def _append_as_matmul(graph: Graph, operator: Any) -> None:
    """Appends a FULLY_CONNECTED or a 1x1 CONV_2D as a BATCH_MATMUL and an ADD.

    XNNPACK, LiteRT's fast CPU backend, accepts a weight that is not constant only in BATCH_MATMUL.
    """
    inputs, weight, bias = [*operator.inputs, -1][:3]  # -1 stands for no bias.
    units = graph.tensors[weight].shape[0]
    product, model = graph.tensor_like(operator.outputs[0]), graph.model
    matmul = make(schema.BatchMatMulOptionsT, adjY=True)
    add = make(
        schema.AddOptionsT, fusedActivationFunction=operator.builtinOptions.fusedActivationFunction
    )
    bias = bias if bias >= 0 else graph.constant(np.zeros(units, np.float32))
    graph.subgraph.operators += [
        model.operator(Op.BATCH_MATMUL, [inputs, weight], [product], matmul),
        model.operator(Op.ADD, [product, bias], operator.outputs, add),
    ]
