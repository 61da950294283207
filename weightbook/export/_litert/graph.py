"""Edits the graph in a LiteRT flatbuffer."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

Op = schema.BuiltinOperator
Type = schema.TensorType


class Model:
    """A whole file: its subgraphs, and the buffers and operator codes that they share."""

    def __init__(self, flatbuffer: Any) -> None:
        self.flatbuffer = flatbuffer
        self._buffers: dict[bytes, int] = {}

    def graphs(self) -> list["Graph"]:
        return [Graph(self, subgraph) for subgraph in self.flatbuffer.subgraphs]

    def add_graph(self, name: str) -> tuple["Graph", int]:
        subgraph = make(
            schema.SubGraphT, name=name, tensors=[], operators=[], inputs=[], outputs=[]
        )
        self.flatbuffer.subgraphs.append(subgraph)
        return Graph(self, subgraph), len(self.flatbuffer.subgraphs) - 1

    def buffer(self, data: bytes) -> int:
        """The index of a buffer that holds `data`. Equal data shares one."""
        if data not in self._buffers:
            self._buffers[data] = len(self.flatbuffer.buffers)
            self.flatbuffer.buffers.append(make(schema.BufferT, data=np.frombuffer(data, np.uint8)))
        return self._buffers[data]

    def code_of(self, operator: Any) -> int:
        return _builtin_code(self.flatbuffer.operatorCodes[operator.opcodeIndex])

    def operator(
        self, code: int, inputs: list[int], outputs: list[int], options: Any = None
    ) -> Any:
        """A new operator, which is in no subgraph yet."""
        codes = self.flatbuffer.operatorCodes
        known = list(map(_builtin_code, codes))
        if code not in known:
            older = min(code, Op.PLACEHOLDER_FOR_GREATER_OP_CODES)
            codes.append(make(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=older))
        index = [*known, code].index(code)
        operator = make(schema.OperatorT, opcodeIndex=index, inputs=inputs, outputs=outputs)
        if options is not None:
            kind = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
            operator.builtinOptions, operator.builtinOptionsType = options, kind
        return operator

    def drop_unused_buffers(self) -> None:
        model = self.flatbuffer
        used = {tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors or []}
        used |= {metadata.buffer for metadata in model.metadata or []}
        for i, buffer in enumerate(model.buffers):
            if i not in used:
                buffer.data = None


class Graph:
    """A subgraph. Its tensors are referred to by their indices."""

    def __init__(self, model: Model, subgraph: Any) -> None:
        self.model, self.subgraph = model, subgraph
        self.tensors = subgraph.tensors or []
        subgraph.tensors = self.tensors

    def tensor(self, shape: Sequence[int], dtype: int, buffer: int = 0) -> int:
        self.tensors.append(make(schema.TensorT, shape=list(shape), type=dtype, buffer=buffer))
        return len(self.tensors) - 1

    def tensor_like(self, index: int) -> int:
        self.tensors.append(copy.copy(self.tensors[index]))
        self.tensors[-1].name = None
        return len(self.tensors) - 1

    def constant(self, values: np.ndarray) -> int:
        dtype = getattr(Type, values.dtype.name.upper())
        return self.tensor(values.shape, dtype, self.model.buffer(values.tobytes()))

    def float_constant(self, index: int) -> np.ndarray | None:
        """The tensor's values, if it is a dense float32 constant."""
        tensor = self.tensors[index]
        data = self.model.flatbuffer.buffers[tensor.buffer].data
        if tensor.type != Type.FLOAT32 or data is None or tensor.isVariable or tensor.sparsity:
            return None
        return np.frombuffer(data, np.float32).reshape(tensor.shape or ()) if len(data) else None

    def apply(
        self, code: int, inputs: list[int], shape: Sequence[int], dtype: int, options: Any = None
    ) -> int:
        """Appends an operator, and returns its output."""
        output = self.tensor(shape, dtype)
        self.subgraph.operators.append(self.model.operator(code, inputs, [output], options))
        return output


def _builtin_code(code: Any) -> int:
    """The schema has an old 8-bit field and a newer one, and says to take the larger."""
    return max(code.builtinCode, code.deprecatedBuiltinCode)


def make(cls: type, **fields: Any) -> Any:
    """An object of one of the schema's classes, with these fields set."""
    table = cls()
    vars(table).update(fields)
    return table
