"""Edits the graph of an ONNX model."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# ONNX Runtime's own operators are in this domain.
RUNTIME_DOMAIN = "com.microsoft"
# About what a Cast node adds to the file.
CAST_BYTES = 40

# A tensor of the graph, by its name; or an array, which becomes a constant.
Operand = str | np.ndarray


class Graph:
    """A model's main graph. New nodes go to the end of `nodes`."""

    def __init__(self, path: str) -> None:
        self.model = onnx.load(path)
        self.nodes = list(self.model.graph.node)
        self.constants = {each.name: each for each in self.model.graph.initializer}
        self._known: dict[tuple[Any, ...], str] = {}
        self._names = (f"wb{i}" for i in itertools.count())

    def take_nodes(self) -> list[Any]:
        """Empties the list of nodes, for the caller to fill again."""
        nodes, self.nodes = self.nodes, []
        return nodes

    def apply(self, op: str, inputs: Sequence[Operand], output: str = "", **attributes: Any) -> str:
        """Appends a node, and returns the name of its output."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, names, [output or next(self._names)], **attributes))
        return self.nodes[-1].output[0]

    def reshape(self, values: Operand, shape: Sequence[int]) -> str:
        return self.apply("Reshape", [values, np.array(shape, np.int64)])

    def constant(self, values: np.ndarray) -> str:
        """Equal constants are stored once, and floats in 16 bits if that loses nothing."""
        if values.dtype == np.float32 and values.nbytes > 2 * CAST_BYTES:
            with np.errstate(over="ignore"):
                halves = values.astype(np.float16)
            if np.array_equal(halves, values):
                return self.apply("Cast", [halves], to=onnx.TensorProto.FLOAT)
        key = values.dtype, values.shape, values.tobytes()
        name = self._known.setdefault(key, next(self._names))
        if name not in self.constants:
            self.set_constant(name, values)
        return name

    def set_constant(self, name: str, values: np.ndarray) -> None:
        self.constants[name] = numpy_helper.from_array(values, name)

    def values(self, name: str) -> np.ndarray | None:
        return numpy_helper.to_array(self.constants[name]) if name in self.constants else None

    def rename_ports(self, inputs: dict[str, str], outputs: dict[str, str]) -> None:
        """Gives the graph these inputs and outputs, in this order. The keys are their old names."""
        graph, nodes = self.model.graph, self.take_nodes()
        for old, new in inputs.items():
            self.apply("Identity", [new], old)
        self.nodes += nodes
        for old, new in outputs.items():
            self.apply("Identity", [old], new)
        for ports, names in (graph.input, inputs), (graph.output, outputs):
            by_name = {port.name: port for port in ports}
            del ports[:]
            for old, new in names.items():
                ports.append(by_name[old])
                ports[-1].name = new

    def drop_unused(self) -> set[str]:
        """Returns the names of the tensors that are still read."""
        used, kept = {port.name for port in self.model.graph.output}, []
        for node in reversed(self.nodes):
            if used.intersection(node.output):
                used.update(name for each in with_nested([node]) for name in each.input)
                kept.append(node)
        self.nodes = kept[::-1]
        self.constants = {name: each for name, each in self.constants.items() if name in used}
        return used

    def write(self, path: str) -> None:
        self.drop_unused()
        graph = self.model.graph
        for field in "node", "initializer", "value_info":
            graph.ClearField(field)
        graph.node.extend(self.nodes)
        graph.initializer.extend(self.constants.values())
        if any(node.domain == RUNTIME_DOMAIN for node in self.nodes):
            self.model.opset_import.append(helper.make_opsetid(RUNTIME_DOMAIN, 1))
        graph.doc_string = ""  # It has the path of a temporary folder.
        onnx.save(self.model, path, format="protobuf")


def with_nested(nodes: Sequence[Any]) -> Iterator[Any]:
    """The nodes, and those in the bodies of their loops and branches."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from with_nested(attribute.g.node)


def attributes_of(node: Any) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}
