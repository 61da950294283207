"""Gives floats to the ops that no integer kernel took, from as few bytes as it can.

A grid is turned into floats by an op that XNNPACK runs only once. Any other codebook is decoded
into a variable in the first inference, and later ones only read that.
"""

import numpy as np

from weightbook._codebooks import Codebook
from weightbook.export._litert import decoding, fusing, layouts
from weightbook.export._litert.graph import Graph, Node, Tensor, make
from weightbook.export._lowering.stand_ins import Role, Use
from weightbook.export._runtime.job import Job
from weightbook.export._runtime.matrices import Matrix

# The name of the subgraph that decodes.
DECODER = "weightbook_decode"
# About what the operators and tensors that decode a weight add to the file.
_OVERHEAD_BYTES = 2048


def run(graphs: list[Graph], job: Job, can_decode: bool) -> None:
    """May add a graph. Without `can_decode`, every such weight is stored as floats."""
    decoder = Graph(DECODER)
    supplier = _Supplier(decoder, job, can_decode)
    for graph in graphs:
        for node in graph.take_nodes():
            supplier.add(graph, node)
    if decoder.nodes:
        once = make("CallOnceOptions", initSubgraphIndex=len(graphs))
        for graph in (each for each in graphs if each.endpoint):
            graph.nodes.insert(0, Node("CALL_ONCE", [], [], once))
        graphs.append(decoder)


class _Supplier:
    def __init__(self, decoder: Graph, job: Job, can_decode: bool) -> None:
        self._decoder, self._job, self._can_decode = decoder, job, can_decode
        self._ops = decoding.LiteRTOps(decoder)
        self._variables: dict[tuple[object, ...], str] = {}

    def add(self, graph: Graph, node: Node) -> None:
        """Appends the node, after the ops that make its weight."""
        if (use := node.use) is None:
            graph.nodes.append(node)
            return
        own, matrix, is_stand_in = use, self._job.floats_for(use), node.op == fusing.STAND_IN
        if is_stand_in and use.role is not Role.OTHER:  # The converter has rewritten its reader.
            use = Use(matrix, Role.OTHER, (1, *matrix.shape), use.place)
        is_matmul = not is_stand_in and fusing.is_product(node, use)
        if self._can_decode and matrix.grid and not matrix.block_size:
            weight, is_matmul = self._dequantized(graph, use, matrix), False
        elif self._can_decode and _is_worth_decoding(matrix):
            weight = self._decoded(graph, use, matrix, is_matmul)
        else:
            weight = Tensor.of(layouts.in_layout(use, matrix.values()), name=matrix.key or "")
            is_matmul = False
        self._job.note_floats(own, matrix.bits if weight.data is None else None)
        if is_stand_in:
            graph.reshape(weight, own.shape, node.outputs[0])
        elif is_matmul:
            _append_as_matmul(graph, node, weight)
        else:
            node.inputs[fusing.weight_position(use)] = weight
            graph.nodes.append(node)

    def _dequantized(self, graph: Graph, use: Use, matrix: Matrix) -> Tensor:
        grid, columns = matrix.without_column_factors()
        integers = layouts.tensor_of(use, grid)
        version = layouts.DEQUANTIZE_VERSIONS[grid.bits]
        weight = graph.apply("DEQUANTIZE", [integers], Tensor(integers.shape), None, version)
        if columns is not None:
            for op, numbers in zip(("Mul", "Add"), columns, strict=True):
                inputs = [weight, Tensor.of(layouts.in_layout(use, numbers, channels=1))]
                weight = graph.apply(op.upper(), inputs, weight.like(), make(f"{op}Options"))
        return weight

    def _decoded(self, graph: Graph, use: Use, matrix: Matrix, as_matrix: bool) -> Tensor:
        """Reads the variable just before its use, so that all the weights share that memory."""
        layout = layouts.in_layout(use, np.broadcast_to(0, matrix.shape)).shape
        shape = list(matrix.shape if as_matrix else layout)
        if (key := (matrix.digest(), use.role is Role.DEPTHWISE, *shape)) not in self._variables:
            self._variables[key] = name = f"{matrix.key}:{len(self._variables)}"
            values = self._ops.decode(matrix)
            if use.role is Role.DEPTHWISE:
                values = self._ops.transpose(values, [1, 0])
            inputs = [_handle(self._decoder, name), self._ops.reshape(values, shape)]
            self._decoder.nodes.append(Node("ASSIGN_VARIABLE", inputs, []))
        handle = _handle(graph, self._variables[key])
        return graph.apply("READ_VARIABLE", [handle], Tensor(shape, name=matrix.key or ""))


def _is_worth_decoding(matrix: Matrix) -> bool:
    if not isinstance(matrix.content, Codebook):
        return False
    return matrix.content.nbytes + _OVERHEAD_BYTES < 4 * matrix.size


def _handle(graph: Graph, name: str) -> Tensor:
    options = make("VarHandleOptions", container="", sharedName=name)
    return graph.apply("VAR_HANDLE", [], Tensor([], "RESOURCE"), options)


def _append_as_matmul(graph: Graph, node: Node, weight: Tensor) -> None:
    """XNNPACK accepts a weight that is not constant only in BATCH_MATMUL."""
    (x, _, bias), (output,) = node.inputs, node.outputs
    assert weight.shape
    transposed = make("BatchMatMulOptions", adjY=True)
    y = graph.apply("BATCH_MATMUL", [x, weight], output.like(), transposed)
    add = make("AddOptions", fusedActivationFunction=node.options.fusedActivationFunction)
    graph.apply("ADD", [y, bias or Tensor.of(np.zeros(weight.shape[0], np.float32))], output, add)
