"""Replaces the ops, and the types of op, that LiteRT Micro has no kernel for."""

from typing import Any

import numpy as np

from weightbook.export._litert.graph import Graph, Node, Rounding, Tensor, make

# The interpreter's CONCATENATION takes no more inputs.
_MAX_PARTS = 10


def run(graph: Graph) -> None:
    for node in graph.take_nodes():
        start = len(graph.nodes)
        if node.op == "SELECT" and len({len(x.shape or ()) for x in node.inputs}) == 1:
            node.op, node.options, node.version = "SELECT_V2", None, 1
        if node.op == "SELECT_V2" and node.outputs[0].dtype == "INT32":
            _select_integers(graph, node)
        elif node.op == "TILE" and node.inputs[1].data is not None:
            _tile(graph, node)
        elif node.op == "GELU":
            _gelu(graph, node)
        elif node.op == "CONCATENATION":
            concatenate(graph, node.inputs, node.options.axis, node.outputs[0])
        else:
            graph.nodes.append(node)
        for added in graph.nodes[start:]:
            added.place = node.place


def cast_bytes(graph: Graph) -> None:
    """For the casts from uint8 that integer activations have not taken over."""
    for node in graph.take_nodes():
        if node.op == "CAST" and (x := node.inputs[0]).dtype == "UINT8":
            x.rounding = Rounding.of(1)
            node.inputs = [graph.apply("DEQUANTIZE", [x], Tensor(x.shape))]
        graph.nodes.append(node)


def concatenate(graph: Graph, parts: list[Tensor], axis: int, output: Tensor) -> None:
    while len(parts) > _MAX_PARTS:
        first, shape = parts[:_MAX_PARTS], list(output.shape or ())
        shape[axis] = sum(part.shape[axis] for part in first if part.shape)
        concatenate(graph, first, axis, joined := output.like(shape=shape))
        parts = [joined, *parts[_MAX_PARTS:]]
    graph.apply("CONCATENATION", parts, output, make("ConcatenationOptions", axis=axis), 2)


def _select_integers(graph: Graph, node: Node) -> None:
    """As `b + condition * (a - b)`. An Embedding selects so, to count negative ids from the end."""
    (condition, a, b), (y,) = node.inputs, node.outputs
    ones = graph.apply("CAST", [condition], condition.like(dtype="INT32"))
    differences = y.like(shape=list(np.broadcast_shapes(a.shape, b.shape)))
    graph.apply("SUB", [a, b], differences, make("SubOptions"))
    changes = graph.apply("MUL", [ones, differences], y.like(), make("MulOptions"))
    graph.apply("ADD", [b, changes], y, make("AddOptions"))


def _tile(graph: Graph, node: Node) -> None:
    """As copies side by side. Keras's UpSampling layers tile."""
    (x, counts), (y,) = node.inputs, node.outputs
    axes = np.flatnonzero(counts.data > 1).tolist() or [0]
    for axis in axes:
        shape = [*x.shape[:axis], x.shape[axis] * int(counts.data[axis]), *x.shape[axis + 1 :]]
        parts, x = [x] * counts.data[axis], y if axis == axes[-1] else y.like(shape=shape)
        concatenate(graph, parts, axis, x)


def _gelu(graph: Graph, node: Node) -> None:
    """As `x * sigmoid(x * (a + b * x * x))`. That is its usual approximation, within 0.0005."""
    (x,), (y,) = node.inputs, node.outputs

    def apply(op: str, first: Tensor, second: Any, output: Tensor | None = None) -> Tensor:
        operand = second if isinstance(second, Tensor) else Tensor.of(np.array([second], "f4"))
        return graph.apply(op.upper(), [first, operand], output or y.like(), make(f"{op}Options"))

    a = (8 / np.pi) ** 0.5
    factors = apply("Add", apply("Mul", apply("Mul", x, x), 0.044715 * a), a)
    apply("Mul", x, graph.apply("LOGISTIC", [apply("Mul", x, factors)], y.like()), y)
