"""Edits the graph in a LiteRT flatbuffer."""

import collections
import copy
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

Op = schema.BuiltinOperator
Type = schema.TensorType

# The versions of these ops that first took a scale for each channel.
PER_CHANNEL_VERSIONS = {
    Op.FULLY_CONNECTED: 12,
    Op.CONV_2D: 5,
    Op.EMBEDDING_LOOKUP: 4,
    Op.DEQUANTIZE: 5,
}


class Model:
    """A whole file: its subgraphs, and the buffers and operator codes that they share."""

    def __init__(self, path: str) -> None:
        self.flatbuffer = flatbuffer_utils.read_model_from_bytearray(
            pathlib.Path(path).read_bytes()
        )
        self._buffers: dict[bytes, int] = {}

    def write(self, path: str) -> None:
        """Writes the file, without the tensors and buffers that the edits have left unused."""
        model = self.flatbuffer
        # The converter worked out the oldest runtime for the ops that it wrote, and not for ours.
        model.metadata = [m for m in model.metadata or [] if m.name != b"min_runtime_version"]
        for position, graph in enumerate(self.graphs()):
            moved = graph.drop_unused_tensors()
            for signature in (s for s in model.signatureDefs if s.subgraphIndex == position):
                for port in *signature.inputs, *signature.outputs:
                    port.tensorIndex = moved[port.tensorIndex]
        users = [*(t for graph in model.subgraphs for t in graph.tensors), *model.metadata]
        for user in users:  # By convention, the first buffer is the empty one.
            user.buffer = 0 if model.buffers[user.buffer].data is None else user.buffer
        kept = sorted({0, *(user.buffer for user in users)})
        model.buffers = [make(_AlignedBuffer, data=model.buffers[i].data) for i in kept]
        places = _places(kept)
        for user in users:
            user.buffer = places[user.buffer]
        pathlib.Path(path).write_bytes(flatbuffer_utils.convert_object_to_bytearray(model))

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
        self,
        code: int,
        inputs: list[int],
        outputs: list[int],
        options: Any = None,
        version: int = 1,
    ) -> Any:
        """A new operator, which is in no subgraph yet. An older runtime refuses its `version`."""
        codes = self.flatbuffer.operatorCodes
        known = list(map(_builtin_code, codes))
        if code not in known:
            older = min(code, Op.PLACEHOLDER_FOR_GREATER_OP_CODES)
            codes.append(make(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=older))
        index = [*known, code].index(code)
        codes[index].version = max(codes[index].version, version)
        operator = make(schema.OperatorT, opcodeIndex=index, inputs=inputs, outputs=outputs)
        if options is not None:
            kind = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
            operator.builtinOptions, operator.builtinOptionsType = options, kind
        return operator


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

    def quantized(self, integers: np.ndarray, scales: np.ndarray, axis: int = 0) -> int:
        """A constant with one scale, or with one for each position on the axis."""
        index = self.constant(integers)
        self.tensors[index].quantization = symmetric(scales, axis if len(scales) > 1 else 0)
        return index

    def values(self, index: int, dtype: str = "float32") -> np.ndarray | None:
        """The tensor's values, if it is a dense constant of this type."""
        tensor = self.tensors[index]
        data = self.model.flatbuffer.buffers[tensor.buffer].data
        is_plain = not (data is None or tensor.isVariable or tensor.sparsity)
        if tensor.type != getattr(Type, dtype.upper()) or not is_plain or not len(data):
            return None
        return np.frombuffer(data, dtype).reshape(self.shape(index))

    def shape(self, index: int) -> list[int]:
        """An axis of open size counts as 1."""
        return _as_list(self.tensors[index].shape)

    def open_shape(self, index: int) -> list[int]:
        """An axis of open size is -1."""
        return _as_list(self.tensors[index].shapeSignature) or self.shape(index)

    def integers(self, values: Any) -> int:
        return self.constant(np.asarray(values, np.int32))

    def readers(self) -> dict[int, list[Any]]:
        """The operators that read each tensor."""
        readers = collections.defaultdict(list)
        for operator in self.subgraph.operators or []:
            for index in _as_list(operator.inputs):
                readers[index].append(operator)
        return readers

    def take_operators(self) -> list[Any]:
        """Empties the list of operators, for the caller to fill again."""
        operators, self.subgraph.operators = self.subgraph.operators or [], []
        return operators

    def drop_unused_tensors(self) -> dict[int, int]:
        """Returns the new index of each that stays."""
        users = [(self.subgraph, "inputs"), (self.subgraph, "outputs")]
        fields = "inputs", "outputs", "intermediates"
        users += [(op, field) for op in self.subgraph.operators or [] for field in fields]
        lists = [(user, field, _as_list(getattr(user, field))) for user, field in users]
        used = {index for _, _, indices in lists for index in indices} - {-1}
        # A tensor in blocks has its scales in another tensor.
        blocks = [getattr(self.tensors[index].quantization, "details", None) for index in used]
        kept = sorted(used | {each.scales for each in blocks if each})
        self.tensors[:], moved = [self.tensors[i] for i in kept], _places(kept) | {-1: -1}
        for each in filter(None, blocks):
            each.scales = moved[each.scales]
        for user, field, indices in lists:
            if indices:
                setattr(user, field, [moved[index] for index in indices])
        return moved

    def apply(
        self,
        code: int,
        inputs: list[int],
        shape: Sequence[int],
        dtype: int,
        options: Any = None,
        version: int = 1,
    ) -> int:
        """Appends an operator, and returns its output."""
        output = self.tensor(shape, dtype)
        self.subgraph.operators.append(
            self.model.operator(code, inputs, [output], options, version)
        )
        return output


class _AlignedBuffer(schema.BufferT):
    """The schema asks for data on 16-byte boundaries, which its Python classes overlook."""

    def Pack(self, builder: Any) -> int:
        if self.data is not None:
            builder.Prep(16, len(self.data))
        return super().Pack(builder)


def name_of(code: int) -> str:
    return next(name for name, value in vars(Op).items() if value == code)


def _as_list(values: Any) -> list[int]:
    return [] if values is None else list(map(int, values))


def _places(kept: list[int]) -> dict[int, int]:
    return {old: new for new, old in enumerate(kept)}


def _builtin_code(code: Any) -> int:
    """The schema has an old 8-bit field and a newer one, and says to take the larger."""
    return max(code.builtinCode, code.deprecatedBuiltinCode)


def symmetric(scales: np.ndarray, axis: int) -> Any:
    """The quantization of a tensor with a scale for each position on the axis, and no offset."""
    return make(
        schema.QuantizationParametersT,
        scale=scales.astype(np.float32),
        zeroPoint=np.zeros(len(scales), np.int64),
        quantizedDimension=axis,
    )


def make(cls: type, **fields: Any) -> Any:
    """An object of one of the schema's classes, with these fields set."""
    table = cls()
    vars(table).update(fields)
    return table
