"""Replaces float ops that XNNPACK lacks, and whose own kernels take one value at a time."""

import numpy as np

from weightbook.export._litert.graph import Graph, Node, Tensor, make

# Keras's score for a masked position. To a softmax, a lower one is the same.
_MASKED_SCORE = -1e9
# Older releases multiply tensors of different shapes only up to so many axes.
_MAX_RANK = 4


def run(graph: Graph) -> None:
    _broadcasts(graph)
    _attention_masks(graph)


def _broadcasts(graph: Graph) -> None:
    """As a product with ones."""
    for node in graph.take_nodes():
        y = node.outputs[0] if node.op == "BROADCAST_TO" else None
        if y and y.dtype == "FLOAT32" and y.shape and len(y.shape) <= _MAX_RANK:
            x, shape = node.inputs
            ones = _apply(graph, node, "FILL", [shape, _number(1)], y.like())
            node.op, node.inputs, node.options, node.version = (
                "MUL",
                [x, ones],
                make("MulOptions"),
                1,
            )
        graph.nodes.append(node)


def _attention_masks(graph: Graph) -> None:
    """As MINIMUM. A select is then left only for the mask's own values, once for all layers."""
    softmaxes = [node for node in graph.nodes if node.op == "SOFTMAX"]
    readers, shares = graph.readers(), {node.outputs[0] for node in softmaxes}
    scores = {node.inputs[0] for node in softmaxes if len(readers[node.inputs[0]]) == 1}
    ceilings: dict[tuple[Tensor, float], Tensor] = {}
    for node in graph.take_nodes():
        if (value := _masked_value(node)) is not None:
            (mask, x, _), (y,) = node.inputs, node.outputs
            if (value == 0 and x in shares) or (value <= _MASKED_SCORE and y in scores):
                if (mask, value) not in ceilings:
                    inputs = [mask, _number(np.finfo(np.float32).max), _number(value)]
                    ceilings[mask, value] = _apply(graph, node, node.op, inputs, Tensor(mask.shape))
                node.op, node.inputs, node.options = "MINIMUM", [x, ceilings[mask, value]], None
                node.version = 1
        graph.nodes.append(node)


def _masked_value(node: Node) -> float | None:
    """What a select of floats gives where its mask is false, if that is one number."""
    if node.op != "SELECT_V2" or (other := node.inputs[2]).dtype != "FLOAT32":
        return None
    return None if other.data is None or other.shape else float(other.data)


def _number(value: float | np.floating) -> Tensor:
    return Tensor.of(np.array(value, np.float32))


def _apply(graph: Graph, reader: Node, op: str, inputs: list[Tensor], output: Tensor) -> Tensor:
    graph.nodes.append(Node(op, inputs, [output], place=reader.place))
    return output
