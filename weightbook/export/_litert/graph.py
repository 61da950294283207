"""A LiteRT file as objects that refer to one another, which is how the passes edit it."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from weightbook.export._lowering.stand_ins import Use
from weightbook.export._runtime.matrices import digest_of

# These have an effect even if nothing reads their results.
_WITH_STATE = "ASSIGN_VARIABLE", "CALL_ONCE", "HASHTABLE_IMPORT", "WHILE", "IF"


@dataclasses.dataclass(frozen=True, eq=False)
class Rounding:
    """A tensor's values are its integers minus `zero_point`, times the scales.

    Attributes:
        scales: One, or one for each position on `axis`, or `[channels, blocks]`.
    """

    scales: np.ndarray
    zero_point: int = 0
    axis: int = 0
    block_size: int = 0

    @classmethod
    def of(cls, scale: float, zero_point: int = 0) -> "Rounding":
        return cls(np.array([scale], np.float32), zero_point)

    def is_like(self, other: "Rounding | None") -> bool:
        if other is None or self.zero_point != other.zero_point:
            return False
        return np.allclose(self.scales, other.scales, 1e-6, 0)


@dataclasses.dataclass(eq=False)
class Tensor:
    """A constant has `data`: its values or, below 8 bits, their packed bytes.

    Attributes:
        shape: With -1 for an axis of open size. It is None if not even the axes are known.
        dtype: The name of one of the schema's `TensorType`s.
        sparsity: If `data` leaves out zeros, the schema's `SparsityParameters`.
    """

    shape: list[int] | None
    dtype: str = "FLOAT32"
    name: str = ""
    data: np.ndarray | None = None
    rounding: Rounding | None = None
    is_variable: bool = False
    sparsity: Any = None

    @classmethod
    def of(cls, values: np.ndarray, rounding: Rounding | None = None, name: str = "") -> "Tensor":
        return cls(list(values.shape), values.dtype.name.upper(), name, values, rounding)

    @classmethod
    def of_integers(cls, values: Any) -> "Tensor":
        return cls.of(np.asarray(values, np.int32))

    def like(self, **changes: Any) -> "Tensor":
        return dataclasses.replace(self, name="", data=None, sparsity=None, **changes)


@dataclasses.dataclass(eq=False)
class Node:
    """An operator. An input that is left out, such as a bias, is None.

    Attributes:
        op: The name of one of the schema's `BuiltinOperator`s.
        place: The layer that it belongs to.
        use: The weight that it is still to be given.
        custom: The name and the options of a custom op.
    """

    op: str
    inputs: list[Any]
    outputs: list[Tensor]
    options: Any = None
    version: int = 1
    place: str = ""
    use: Use | None = None
    custom: tuple[bytes, Any] | None = None


@dataclasses.dataclass(eq=False)
class Graph:
    """A subgraph. One that is an endpoint has its name, and names for its inputs and outputs."""

    name: str
    nodes: list[Node] = dataclasses.field(default_factory=list)
    inputs: list[Tensor] = dataclasses.field(default_factory=list)
    outputs: list[Tensor] = dataclasses.field(default_factory=list)
    endpoint: str | None = None
    input_names: list[str] = dataclasses.field(default_factory=list)
    output_names: list[str] = dataclasses.field(default_factory=list)

    def take_nodes(self) -> list[Node]:
        """Empties the list of nodes, for the caller to fill again."""
        nodes, self.nodes = self.nodes, []
        return nodes

    def apply(
        self, op: str, inputs: Sequence[Any], output: Tensor, options: Any = None, version: int = 1
    ) -> Tensor:
        """Appends a node."""
        self.nodes.append(Node(op, list(inputs), [output], options, version))
        return output

    def reshape(self, x: Tensor, shape: Sequence[int], output: Tensor | None = None) -> Tensor:
        output = output or x.like(shape=list(shape))
        return self.apply("RESHAPE", [x, Tensor.of_integers(shape)], output)

    def readers(self) -> dict[Tensor, list[Node | None]]:
        """The nodes that read each tensor, with None for the graph's caller."""
        readers: dict[Tensor, list[Node | None]] = collections.defaultdict(list)
        for node in self.nodes:
            for x in filter(None, node.inputs):
                readers[x].append(node)
        for y in self.outputs:
            readers[y].append(None)
        return readers

    def tensors(self) -> list[Tensor]:
        of_nodes = (x for node in self.nodes for x in (*node.inputs, *node.outputs) if x)
        return list(dict.fromkeys([*self.inputs, *of_nodes, *self.outputs]))

    def merge_constants(self) -> None:
        """Equal integers share a buffer in any case. As one tensor, they share their scales too."""
        known: dict[tuple[Any, ...], Tensor] = {}
        for node in self.nodes:
            for i, x in enumerate(node.inputs):
                if x and x.rounding and x.data is not None and not x.sparsity:
                    digests = map(digest_of, (x.data, x.rounding.scales))
                    key = x.dtype, x.rounding.zero_point, x.rounding.axis, *x.shape, *digests
                    node.inputs[i] = known.setdefault(key, x)

    def drop_unused(self) -> None:
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.op in _WITH_STATE or needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]


def make(name: str, /, **fields: Any) -> Any:
    """An object of one of the schema's tables, such as "AddOptions", with these fields set."""
    table = getattr(schema, f"{name}T")()
    vars(table).update(fields)
    return table
