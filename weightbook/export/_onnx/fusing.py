"""Replaces groups of nodes by the standard operators for which the runtime has faster kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from weightbook.export._onnx.graph import Graph, attributes_of

# A pattern is an op with the patterns of its inputs, a number for a constant of that value, or a
# name for any tensor. A name that comes twice is the same tensor.
Pattern = tuple[Any, ...] | float | str
_COMMUTATIVE = "Add", "Mul"


def run(graph: Graph) -> None:
    def add(node: Any) -> None:
        for pattern, replace in _RULES:
            found = _match_node(graph, pattern, node, {})
            if found is not None and replace(graph, node, **found):
                return
        graph.nodes.append(node)

    graph.rebuild(add)


def _match_node(graph: Graph, pattern: Any, node: Any, found: Any) -> dict[str, str] | None:
    op, *parts = pattern
    if node is None or node.op_type != op or len(node.input) != len(parts):
        return None
    for inputs in [node.input, node.input[::-1]][: 1 + (op in _COMMUTATIVE)]:
        names = found
        for part, x in zip(parts, inputs, strict=True):
            names = None if names is None else _match(graph, part, x, names)
        if names is not None:
            return names
    return None


def _match(graph: Graph, pattern: Pattern, x: str, found: Any) -> dict[str, str] | None:
    if isinstance(pattern, str):
        return found | {pattern: x} if found.get(pattern, x) == x else None
    if isinstance(pattern, tuple):
        return _match_node(graph, pattern, graph.producer(x), found)
    value = _number(graph, x)
    return found if value is not None and math.isclose(value, pattern, rel_tol=1e-6) else None


def _number(graph: Graph, name: str) -> float | None:
    values = graph.values(name)
    if values is None or values.size != 1 or values.dtype != np.float32:
        return None
    return values.item()


def _listed(graph: Graph, name: str) -> Any:
    return None if (values := graph.values(name)) is None else values.tolist()


def _hard_sigmoid(offset: float) -> Callable[..., str]:
    def replace(graph: Graph, node: Any, x: str) -> str:
        return graph.apply("HardSigmoid", [x], node.output[0], alpha=1 / 6, beta=offset)

    return replace


def _gelu(graph: Graph, node: Any, x: str, **_: str) -> str:
    """In the form that the runtime knows. The op itself needs a later version of ONNX."""
    root, one, half = (np.array(n, np.float32) for n in (math.sqrt(2), 1, 0.5))
    gate = graph.apply("Add", [graph.apply("Erf", [graph.apply("Div", [x, root])]), one])
    return graph.apply("Mul", [graph.apply("Mul", [x, gate]), half], node.output[0])


def _layer_norm(graph: Graph, node: Any, x: str, **names: str) -> str | None:
    """The mean is still subtracted first: the runtime fuses an Add and this into a slow kernel."""
    centring = _match(graph, _CENTRED, x, {})
    epsilon, vectors = _number(graph, names["epsilon"]), [names["gamma"], names["beta"]]
    if not centring or any(_listed(graph, each["axes"]) != [-1] for each in (names, centring)):
        return None
    constants = (each for each in map(graph.values, vectors) if each is not None)
    flat = [each.ravel() for each in constants if each.ndim and 1 < each.size == each.shape[-1]]
    if len(flat) < 2 or epsilon is None:
        return None
    return graph.apply("LayerNormalization", [x, *flat], node.output[0], epsilon=epsilon)


def _is_centred(graph: Graph, x: str) -> bool:
    """Then it is a part of what `_layer_norm` replaces."""
    return _match(graph, _CENTRED, x, {}) is not None


def _rms_norm(graph: Graph, node: Any, x: str, **names: str) -> str | None:
    """In the form that the runtime knows, as for `_gelu`."""
    if _listed(graph, names["axes"]) != [-1] or _is_centred(graph, x):
        return None
    mean = graph.apply(
        "ReduceMean", [graph.apply("Pow", [x, np.array(2, np.float32)]), names["axes"]]
    )
    root = graph.apply("Sqrt", [graph.apply("Add", [mean, names["epsilon"]])])
    return graph.apply("Mul", [graph.apply("Div", [x, root]), names["gamma"]], node.output[0])


def _pooling(graph: Graph, node: Any, x: str, axes: str) -> str | None:
    """With this op, the runtime keeps an image in the layout of its convolutions."""
    is_image = _listed(graph, axes) == [2, 3] and len(graph.shape(x)) == 4
    if not is_image or not attributes_of(node).get("keepdims", 1):
        return None
    return graph.apply("GlobalAveragePool", [x], node.output[0])


def _reshape(graph: Graph, node: Any, x: str, sizes: str) -> str | None:
    """One that changes nothing, as the converter leaves around a pooled image."""
    if not (before := graph.shape(x)) or _listed(graph, sizes) != [-1, *before[1:]]:
        return None
    return graph.apply("Identity", [x], node.output[0])


def _einsum(graph: Graph, node: Any, a: str, b: str) -> str | None:
    """One that is a batch of matrix products, as in attention."""
    equation = attributes_of(node)["equation"].decode().replace(" ", "")
    left, right, result = terms = equation.replace("->", ",").split(",")
    batch = [c for c in result if c in left and c in right]
    rows, columns = ([c for c in term if c in result and c not in batch] for term in (left, right))
    summed = [c for c in left if c not in result]
    orders = batch + rows + summed, batch + summed + columns, batch + rows + columns
    if "." in equation or {len(rows), len(columns), len(summed)} != {1}:
        return None
    if any(sorted(term) != sorted(order) for term, order in zip(terms, orders, strict=True)):
        return None

    def moved(x: str, before: Any, after: Any, y: str = "") -> str:
        return graph.apply("Transpose", [x], y, perm=list(map(before.index, after)))

    product = graph.apply("MatMul", [moved(a, left, orders[0]), moved(b, right, orders[1])])
    return moved(product, orders[2], result, node.output[0])


_CENTRED = "Sub", "raw", ("ReduceMean", "raw", "axes")
_VARIANCE = "ReduceMean", ("Mul", "x", "x"), "axes"
_FACTORS = "Mul", ("Reciprocal", ("Sqrt", ("Add", _VARIANCE, "epsilon"))), "gamma"
_INVERSE_ROOTS = [
    ("Reciprocal", ("Sqrt", ("Add", ("ReduceMean", square, "axes"), "epsilon")))
    for square in (("Pow", "x", 2.0), ("Mul", "x", "x"))
]
_ERFC = "Sub", ("CastLike", 1.0, "erf"), ("Erf", ("Mul", ("Neg", "x"), math.sqrt(0.5)))
_RULES: list[tuple[Pattern, Callable[..., str | None]]] = [
    (("Mul", ("Clip", ("Add", "x", 3.0), 0.0, 6.0), 1 / 6), _hard_sigmoid(0.5)),
    (("Mul", ("Clip", "x", 0.0, 6.0), 1 / 6), _hard_sigmoid(0.0)),
    (("Mul", ("Mul", 0.5, "x"), _ERFC), _gelu),
    (("Add", ("Mul", "x", _FACTORS), "beta"), _layer_norm),
    *((("Mul", "x", ("Mul", each, "gamma")), _rms_norm) for each in _INVERSE_ROOTS),
    *((("Mul", ("Mul", "x", each), "gamma"), _rms_norm) for each in _INVERSE_ROOTS),
    (("ReduceMean", "x", "axes"), _pooling),
    (("Reshape", "x", "sizes"), _reshape),
    (("Einsum", "a", "b"), _einsum),
]
