"""Knows which tensors of an ONNX graph are a clustered weight in some layout."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from weightbook._codebooks import Codebook
from weightbook.export._onnx.graph import Graph, attributes_of


class Layouts(dict[str, Callable[[], np.ndarray]]):
    """For each such tensor's name, how to get its values. Show `follow` each node, in order."""

    def __init__(self, graph: Graph, codebooks: Mapping[str, Codebook]) -> None:
        super().__init__({name: book.dense for name, book in codebooks.items()})
        self._graph = graph

    def follow(self, node: Any) -> None:
        if not (node.input and (source := self.get(node.input[0]))):
            return
        if node.op_type == "Identity":
            self[node.output[0]] = source
        elif node.op_type == "Transpose":
            order = attributes_of(node).get("perm")
            self[node.output[0]] = lambda: source().transpose(order)
        elif node.op_type == "Reshape":
            shape = self._graph.values(node.input[1])
            if shape is not None and shape.all():
                self[node.output[0]] = lambda: source().reshape(shape)
