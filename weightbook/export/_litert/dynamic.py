"""Gives integer weights to the products and lookups whose inputs and outputs are floats.

XNNPACK, LiteRT's fast backend, takes a grid as it is, and rounds each input of the product to 8
bits as it runs.
"""

from ai_edge_litert.schema_py_generated import TensorType

from weightbook.export._litert import fusing, layouts
from weightbook.export._litert.graph import Graph, Node, Tensor, make
from weightbook.export._lowering.stand_ins import Role, Use
from weightbook.export._runtime.job import Job

# The integer kernels pad an image's channels to this many. With fewer, as in a photograph, floats
# are several times faster.
_MIN_INPUT_CHANNELS = 8
# With fewer filters, or values in each, it takes longer to round the image than integers save.
_MIN_FILTERS, _MIN_FILTER_SIZE = 48, 256


def run(graph: Graph, job: Job) -> None:
    for node in graph.take_nodes():
        if not (node.use and _in_integers(graph, node, node.use, job)):
            graph.nodes.append(node)


def _in_integers(graph: Graph, node: Node, use: Use, job: Job) -> bool:
    """Appends the node in integers, if it can be."""
    if node.op == "CONV_2D" and node.inputs[0].shape[-1] != use.shape[-1]:
        return job.decline(use, "no integer kernel for its grouped convolution")
    if node.op == "CONV_2D" and use.shape[-1] < _MIN_INPUT_CHANNELS:
        return job.decline(use, "floats are faster with so few input channels")
    is_small = use.shape[0] < _MIN_FILTERS or use.matrix.shape[1] < _MIN_FILTER_SIZE
    if node.op == "CONV_2D" and use.has_many_rows and is_small:
        return job.decline(use, "floats are faster for so small a convolution")
    if node.op not in ("FULLY_CONNECTED", "CONV_2D", "GATHER"):
        return False
    if not (matrix := job.grid_for(use, is_static=False)):
        return False
    weight, node.use = layouts.tensor_of(use, matrix), None
    if use.role is Role.LOOKUP:
        _look_up(graph, node, weight)
        return True
    node.inputs[1], node.version = weight, 5
    if use.role is Role.PRODUCT:
        node.options.asymmetricQuantizeInputs = True
        node.version = 14 if matrix.bits == 2 else 12
    graph.nodes.append(node)
    if matrix.block_size:  # Before 2.4, the built-in kernel for blocks skips an activation.
        fusing.split_activation(graph, node)
    return True


def _look_up(graph: Graph, gather: Node, table: Tensor) -> None:
    """GATHER would need the table as floats. EMBEDDING_LOOKUP decodes only the rows."""
    ids, (output,) = gather.inputs[1], gather.outputs
    assert table.shape and output.shape
    flat = ids if ids.dtype == "INT32" else graph.apply("CAST", [ids], ids.like(dtype="INT32"))
    inputs, version = [graph.reshape(flat, [-1]), table], 5 if table.dtype == "INT2" else 4
    rows = graph.apply("EMBEDDING_LOOKUP", inputs, Tensor([-1, table.shape[1]]), None, version)
    if output.shape.count(-1) <= 1:
        graph.reshape(rows, output.shape, output)
        return
    as_int32, rank = make("ShapeOptions", outType=TensorType.INT32), len(output.shape)
    parts = [graph.apply("SHAPE", [ids], Tensor([rank - 1], "INT32"), as_int32)]
    parts.append(Tensor.of_integers(table.shape[1:]))
    shape = graph.apply(
        "CONCATENATION", parts, Tensor([rank], "INT32"), make("ConcatenationOptions")
    )
    graph.apply("RESHAPE", [rows, shape], output)
