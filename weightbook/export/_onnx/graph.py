"""Edits the graph of an ONNX model."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from weightbook.export._lowering.stand_ins import Use
from weightbook.export._onnx.target import WEIGHTS_FILE
from weightbook.export._runtime import matrices

# ONNX Runtime's own operators are in this domain.
RUNTIME_DOMAIN = "com.microsoft"
# About what a Cast node adds to the file.
CAST_BYTES = 40
# The runtime reads shapes and the like before it opens any other file.
_MAX_INLINE_BYTES = 1024

# A tensor of the graph, by its name; or an array, which becomes a constant.
Operand = str | np.ndarray


class SharedWeights:
    """A file beside several models, which holds each of their large constants once."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._offsets = file, dict[bytes, int]()

    def move_out(self, tensor: Any) -> None:
        if len(data := tensor.raw_data) > _MAX_INLINE_BYTES:
            if (digest := hashlib.sha256(data).digest()) not in self._offsets:
                self._file.write(bytes(-self._file.tell() % 64))
                self._offsets[digest] = self._file.tell()
                self._file.write(data)
            external_data_helper.set_external_data(
                tensor, WEIGHTS_FILE, self._offsets[digest], len(data)
            )
            tensor.ClearField("raw_data")


class Graph:
    """A model's graph. New nodes go to the end of `nodes`, and constants into the main graph."""

    def __init__(self, path: str) -> None:
        self.model = onnx.load(path, "protobuf", load_external_data=False)
        self.model.opset_import.append(helper.make_opsetid(RUNTIME_DOMAIN, 1))
        self.nodes = list(self.model.graph.node)
        self._constants: dict[str, Any] = {each.name: each for each in self.model.graph.initializer}
        self._known: dict[tuple[Any, ...], str] = {}
        self._names = (f"wb{i}" for i in itertools.count())
        self._producers: dict[str, Any] = {}

    def rebuild(self, add: Callable[[Any], None]) -> None:
        """Has `add` append what takes the place of each node, also in loops and branches."""
        nodes, self.nodes = self.nodes, []
        self._producers |= {y: node for node in nodes for y in node.output}
        for node in nodes:
            for body in (each.g for each in node.attribute if each.HasField("g")):
                outer, self.nodes = self.nodes, list(body.node)
                self.rebuild(add)
                _set_nodes(body, _used_nodes(self.nodes, body)[0])
                self.nodes = outer
            add(node)

    def apply(self, op: str, inputs: Sequence[Any], output: str = "", /, **attributes: Any) -> str:
        """Appends a node with these operands, and returns the name of its output."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, names, [output or next(self._names)], **attributes))
        return self.nodes[-1].output[0]

    def reshape(self, values: Operand, shape: Sequence[int], output: str = "") -> str:
        """It skips a Reshape just before, as the runtime copies a constant for each op on it."""
        for last in self.nodes[-1:] if isinstance(values, str) else ():
            if last.op_type == "Reshape" and last.output[0] == values:
                values = last.input[0]
        return self.apply("Reshape", [values, np.array(shape, np.int64)], output)

    def constant(self, values: np.ndarray) -> str:
        """Equal constants are stored once, and floats in 16 bits if that loses nothing."""
        if values.dtype == np.float32 and values.nbytes > 2 * CAST_BYTES:
            with np.errstate(over="ignore"):
                halves = values.astype(np.float16)
            if np.array_equal(halves, values):
                return self.apply("Cast", [halves], to=onnx.TensorProto.FLOAT)
        key = values.dtype, values.shape, matrices.digest_of(values)
        name = self._known.setdefault(key, next(self._names))
        self._constants.setdefault(name, values)
        return name

    def label(self, use: Use) -> None:
        """Notes in the last node that its constants are this weight."""
        if use.matrix.key:
            note = [use.matrix.key, use.shape]
            self.nodes[-1].doc_string = json.dumps(note, separators=(",", ":"))

    def values(self, name: str) -> np.ndarray | None:
        found = self._constants.get(name)
        return numpy_helper.to_array(found) if isinstance(found, onnx.TensorProto) else found

    def producer(self, name: str) -> Any:
        """Within `rebuild`, the node that computed this tensor before, if any."""
        return self._producers.get(name)

    def shape(self, name: str) -> list[int | None]:
        """That of one of the converter's tensors. It is empty if it is not known."""
        found = self._types.get(name)
        return [axis.dim_value or None for axis in found.shape.dim] if found else []

    @functools.cached_property
    def _types(self) -> dict[str, Any]:
        inferred = onnx.shape_inference.infer_shapes(self.model).graph
        return {x.name: x.type.tensor_type for x in (*inferred.input, *inferred.value_info)}

    def readers(self) -> dict[str, list[Any]]:
        """The nodes that read each tensor, with None for the graph's caller."""
        readers: dict[str, list[Any]] = {port.name: [None] for port in self.model.graph.output}
        for node in with_nested(self.nodes):
            for name in node.input:
                readers.setdefault(name, []).append(node)
        return readers

    def rename_ports(self, inputs: dict[str, str], outputs: dict[str, str]) -> None:
        """Gives the graph these inputs and outputs, in this order. The keys are their old names."""
        graph, nodes, self.nodes = self.model.graph, self.nodes, []
        for old, new in inputs.items():
            self.apply("Identity", [new], old)
        self.nodes += nodes
        for old, new in outputs.items():
            self.apply("Identity", [old], new)
        for ports, names in (graph.input, inputs), (graph.output, outputs):
            by_name = {port.name: port for port in ports}
            del ports[:]
            for old, new in names.items():
                ports.append(by_name.get(old) or onnx.ValueInfoProto())
                ports[-1].name = new

    def drop_unused(self) -> set[str]:
        """Returns the names of the tensors that are still read."""
        self.nodes, used = _used_nodes(self.nodes, self.model.graph)
        return used

    def write(self, path: str, shared: SharedWeights | None = None) -> None:
        graph, used = self.model.graph, self.drop_unused()
        _set_nodes(graph, self.nodes)
        graph.ClearField("initializer")
        for name in filter(used.__contains__, self._constants):
            graph.initializer.append(numpy_helper.from_array(self.values(name), name))
            if shared:
                shared.move_out(graph.initializer[-1])
        if not any(node.domain == RUNTIME_DOMAIN for node in with_nested(self.nodes)):
            del self.model.opset_import[-1]
        graph.doc_string = ""  # It has the path of a temporary folder.
        with open(path, "wb") as file:
            file.write(self.model.SerializeToString())


def with_nested(nodes: Sequence[Any]) -> Iterator[Any]:
    """The nodes, and those in the bodies of their loops and branches."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from with_nested(attribute.g.node)


def attributes_of(node: Any) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _used_nodes(nodes: list[Any], graph: Any) -> tuple[list[Any], set[str]]:
    """Those that the graph's outputs depend on, and the names of the tensors that they read."""
    used, kept = {port.name for port in graph.output}, []
    for node in reversed(nodes):
        if used.intersection(node.output):
            used.update(name for each in with_nested([node]) for name in each.input)
            kept.append(node)
    return kept[::-1], used


def _set_nodes(graph: Any, nodes: list[Any]) -> None:
    for field in "node", "value_info":
        graph.ClearField(field)
    graph.node.extend(nodes)
