"""Finds the op that reads each stand-in, and gives each product its bias and its activation.

The converter does the latter only for a constant weight, or for inputs of two axes.
"""

from collections.abc import Sequence

from ai_edge_litert.schema_py_generated import ActivationFunctionType

from weightbook.export._litert.graph import Graph, Node, Tensor, make
from weightbook.export._lowering import stand_ins
from weightbook.export._lowering.stand_ins import Role, Use

STAND_IN = "RANDOM_UNIFORM"
# For each role, its op and the position of the weight among that op's inputs.
_READERS = {
    Role.PRODUCT: ("FULLY_CONNECTED", 1),
    Role.CONVOLUTION: ("CONV_2D", 1),
    Role.DEPTHWISE: ("DEPTHWISE_CONV_2D", 1),
    Role.TRANSPOSED: ("TRANSPOSE_CONV", 1),
    Role.LOOKUP: ("GATHER", 0),
}
_ACTIVATIONS = "RELU", "RELU6", "RELU_N1_TO_1"


def run(graph: Graph, uses: Sequence[Use]) -> None:
    """Afterwards, each node with a `use` lacks that weight. It is a reader, or else a stand-in."""
    weights: dict[Tensor, Use] = {}
    for node in graph.nodes:
        if node.op == STAND_IN and node.options.seed == stand_ins.SEED:
            node.use = weights[node.outputs[0]] = uses[node.options.seed2]
        elif node.op in ("RESHAPE", "TRANSPOSE") and node.inputs[0] in weights:
            # However the converter has come there, the reader's own layout is known.
            weights[node.outputs[0]] = weights[node.inputs[0]]
        else:
            _take_weight(node, weights)
        node.place = node.use.place if node.use else node.place
    readers, fused = graph.readers(), set()
    for node in graph.take_nodes():
        while node.op == "FULLY_CONNECTED" and node.use:
            after, *others = readers[node.outputs[0]]
            if others or not after or not _fuse(node, after):
                break
            fused.add(after)
        if node not in fused:
            graph.nodes.append(node)
    graph.drop_unused()


def weight_position(use: Use) -> int:
    return _READERS[use.role][1]


def is_product(node: Node, use: Use) -> bool:
    """Whether the node multiplies the last axis of its input by a matrix."""
    if node.op not in ("FULLY_CONNECTED", "CONV_2D"):
        return False
    shape, options = node.inputs[0].shape, node.options
    if not shape or shape[-1] != use.shape[-1]:
        return False
    if node.op == "FULLY_CONNECTED":
        return options.keepNumDims or len(shape) == 2
    return use.shape[1:3] == (1, 1) and options.strideH == options.strideW == 1


def split_activation(graph: Graph, product: Node) -> None:
    """Appends the activation of the graph's last node as an op of its own."""
    for op in _ACTIVATIONS:
        if product.options.fusedActivationFunction == getattr(ActivationFunctionType, op):
            (y,), product.options.fusedActivationFunction = product.outputs, 0
            product.outputs = [y.like()]
            graph.nodes.append(Node(op, product.outputs[:], [y], place=product.place))


def _take_weight(node: Node, weights: dict[Tensor, Use]) -> None:
    if node.op == "BATCH_MATMUL" and not node.options.adjX:
        use = weights.get(node.inputs[1])
        if use and use.role is Role.PRODUCT:
            node.op, node.version, node.inputs = "FULLY_CONNECTED", 5, [*node.inputs, None]
            node.options = make("FullyConnectedOptions", keepNumDims=True)
    for role, (op, position) in _READERS.items():
        if node.op == op and (use := weights.get(node.inputs[position])) and use.role is role:
            node.use, node.inputs[position] = use, None


def _fuse(product: Node, after: Node) -> bool:
    """Makes the product do what the node after it does, if it can."""
    assert product.use
    if product.options.fusedActivationFunction:
        return False
    if after.op in _ACTIVATIONS:
        activation = getattr(ActivationFunctionType, after.op)
    elif after.op == "ADD" and product.inputs[2] is None:
        (bias,) = (x for x in after.inputs if x is not product.outputs[0])
        if bias.data is None or bias.shape != [product.use.shape[0]]:
            return False
        product.inputs[2], activation = bias, after.options.fusedActivationFunction
    else:
        return False
    product.options.fusedActivationFunction, product.outputs = activation, after.outputs
    return True
