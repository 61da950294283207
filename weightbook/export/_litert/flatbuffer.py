"""Reads and writes the bytes of a LiteRT file."""

import collections
import math
import re
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from weightbook._isolated import MicroRunner
from weightbook.export._litert.graph import Graph, Node, Rounding, Tensor, make
from weightbook.export._runtime import matrices

_OPS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {code: name for name, code in vars(schema.TensorType).items() if name.isupper()}
# A constant of any other type is kept as bytes.
_ITEM_BYTES = {"FLOAT32": 4, "FLOAT16": 2, "INT8": 1, "INT32": 4, "INT64": 8}


def read(path: str) -> list[Graph]:
    model = schema.ModelT.InitFromPackedBuf(np.fromfile(path, np.uint8).data, 0)
    signatures = {each.subgraphIndex: each for each in model.signatureDefs or []}
    graphs = []
    for position, subgraph in enumerate(model.subgraphs):
        tensors: list[Any] = [_read_tensor(model, subgraph, x) for x in subgraph.tensors or []]
        tensors.append(None)  # An input that is left out has the index -1.

        def listed(indices: Any, tensors: list[Any] = tensors) -> list[Any]:
            return [] if indices is None else [tensors[index] for index in indices]

        graph = Graph(_text(subgraph.name), [], listed(subgraph.inputs), listed(subgraph.outputs))
        for each in subgraph.operators or []:
            code = model.operatorCodes[each.opcodeIndex]
            # The schema has an old 8-bit field and a newer one, and says to take the larger.
            op = _OPS[max(code.builtinCode, code.deprecatedBuiltinCode)]
            options = each.builtinOptions or each.builtinOptions2
            node = Node(op, listed(each.inputs), listed(each.outputs), options, code.version)
            node.custom = (code.customCode, each.customOptions) if op == "CUSTOM" else None
            graph.nodes.append(node)
        if signature := signatures.get(position):
            graph.endpoint = _text(signature.signatureKey)
            for side, ports in ("input", signature.inputs or []), ("output", signature.outputs):
                setattr(graph, f"{side}s", [tensors[port.tensorIndex] for port in ports])
                setattr(graph, f"{side}_names", [_text(port.name) for port in ports])
        graphs.append(graph)
    return graphs


def write(
    graphs: list[Graph],
    path: str,
    required: tuple[str, int] | None = None,
    is_for_micro: bool = False,
) -> None:
    """`required` is an op's version that the file lists without using it."""
    writer = _Writer(is_for_micro)
    # `compare` tells the runtime from this op's name, which a file without tables would lack.
    description = MicroRunner.OWN_OP if is_for_micro else None
    model = make("Model", version=3, description=description, subgraphs=[], signatureDefs=[])
    for position, graph in enumerate(graphs):
        model.subgraphs.append(subgraph := writer.subgraph(graph))
        if graph.endpoint:
            inputs = list(map(_port, graph.input_names, subgraph.inputs))
            outputs = list(map(_port, graph.output_names, subgraph.outputs))
            ports = {"inputs": inputs, "outputs": outputs, "subgraphIndex": position}
            model.signatureDefs.append(make("SignatureDef", signatureKey=graph.endpoint, **ports))
    if required:
        writer.code(*required)
    model.operatorCodes, model.buffers = list(writer.codes.values()), writer.buffers
    # With room for everything, the builder never copies what it has.
    size = sum(each.data.nbytes + 32 for each in writer.buffers[1:]) + writer.table_bytes
    builder = _Builder(min(size, flatbuffers.Builder.MAX_BUFFER_SIZE))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    with open(path, "wb") as file:
        file.write(memoryview(builder.Bytes)[builder.Head() :])


class _Writer:
    """Numbers what a file's subgraphs share: its buffers and its operator codes."""

    def __init__(self, is_for_micro: bool) -> None:
        self.buffers = [make("Buffer")]  # By convention, the first is empty.
        self.codes: dict[tuple[Any, ...], Any] = {}
        self.table_bytes = 2**16
        self._by_digest: dict[bytes, int] = {}
        self._names = collections.Counter([""])
        self._is_for_micro = is_for_micro

    def subgraph(self, graph: Graph) -> Any:
        tensors = graph.tensors()
        numbers: dict[Any, int] = {x: i for i, x in enumerate(tensors)} | {None: -1}
        # The ports come first, so that they keep their names.
        made = {x: self._tensor(x) for x in dict.fromkeys(graph.inputs + graph.outputs + tensors)}
        tables = [made[x] for x in tensors]
        for tensor, table in zip(tensors, list(tables), strict=True):
            if tensor.rounding and tensor.rounding.block_size:  # Its scales are a tensor too.
                table.quantization.details.scales = len(tables)
                tables.append(self._tensor(Tensor.of(tensor.rounding.scales)))
        ports = {"inputs": graph.inputs, "outputs": graph.outputs}
        fields = {side: [numbers[x] for x in each] for side, each in ports.items()}
        operators = [self._operator(node, numbers) for node in graph.nodes]
        name = None if self._is_for_micro else graph.name
        return make("SubGraph", name=name, tensors=tables, operators=operators, **fields)

    def code(self, op: str, version: int, custom: bytes | None = None) -> int:
        """Each version has a code of its own, so that no op claims a newer one than it needs."""
        if (key := (op, version, custom)) not in self.codes:
            code = getattr(schema.BuiltinOperator, op)
            older = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
            fields = {"builtinCode": code, "deprecatedBuiltinCode": older, "customCode": custom}
            self.codes[key] = make("OperatorCode", version=version, **fields)
        return list(self.codes).index(key)

    def _operator(self, node: Node, numbers: dict[Any, int]) -> Any:
        name, custom_options = node.custom or (None, None)
        inputs, outputs = ([numbers[x] for x in each] for each in (node.inputs, node.outputs))
        table = make("Operator", inputs=inputs, outputs=outputs, customOptions=custom_options)
        table.opcodeIndex = self.code(node.op, node.version, name)
        kind = type(node.options).__name__.removesuffix("T")
        if number := getattr(schema.BuiltinOptions, kind, 0):
            table.builtinOptions, table.builtinOptionsType = node.options, number
        if number := getattr(schema.BuiltinOptions2, kind, 0):
            table.builtinOptions2, table.builtinOptions2Type = node.options, number
        return table

    def _tensor(self, tensor: Tensor) -> Any:
        dtype, shape = getattr(schema.TensorType, tensor.dtype), tensor.shape or []
        table = make("Tensor", type=dtype, shape=[*map(abs, shape)], isVariable=tensor.is_variable)
        if not self._is_for_micro:  # It reads none of these, and they would take up flash.
            table.name, table.hasRank = self._unique(tensor.name), tensor.shape is not None
            table.shapeSignature = shape if -1 in shape else None
        if tensor.data is not None:
            digest = matrices.digest_of(tensor.data)
            table.buffer = self._by_digest.setdefault(digest, len(self.buffers))
            if table.buffer == len(self.buffers):
                self.buffers.append(_Buffer(tensor.data))
        table.sparsity = tensor.sparsity
        self.table_bytes += 400 + len(tensor.name)
        if rounding := tensor.rounding:
            table.quantization = self._quantization(rounding)
            self.table_bytes += 12 * rounding.scales.size * (not rounding.block_size)
        return table

    def _unique(self, name: str) -> str:
        """Tools such as ai-edge-quantizer tell tensors apart by name. `read` drops the number."""
        self._names[name] += 1
        return f"{name}#{self._names[name]}" if self._names[name] > 1 else name

    def _quantization(self, rounding: Rounding) -> Any:
        table = make("QuantizationParameters", quantizedDimension=rounding.axis)
        if size := rounding.block_size:
            table.detailsType = schema.QuantizationDetails.BlockwiseQuantization
            table.details = make("BlockwiseQuantization", zeroPoints=-1, blockSize=size)
        else:
            # On Micro one zero point stands for all, which spares 8 bytes a channel.
            count = 1 if self._is_for_micro else len(rounding.scales)
            table.scale = rounding.scales.astype(np.float32)
            table.zeroPoint = np.full(count, rounding.zero_point, np.int64)
        return table


class _Builder(flatbuffers.Builder):
    """Equal vectors, such as zero points or the scales of two endpoints, are written once."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._written: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        if (key := (x.dtype.str, matrices.digest_of(x))) not in self._written:
            self._written[key] = super().CreateNumpyVector(x)
        return self._written[key]


class _Buffer:
    """The schema asks for data on 16-byte boundaries, which its own Python class overlooks."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data

    def Pack(self, builder: Any) -> int:
        builder.StartVector(1, self.data.nbytes, 16)
        builder.head -= self.data.nbytes
        target = np.frombuffer(builder.Bytes, self.data.dtype, self.data.size, builder.head)
        target.reshape(self.data.shape)[...] = self.data
        del target  # The builder cannot grow while an array refers to its bytes.
        vector = builder.EndVector()
        schema.BufferStart(builder)
        schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)


def _port(name: str, index: int) -> Any:
    return make("TensorMap", name=name, tensorIndex=index)


def _read_tensor(model: Any, subgraph: Any, table: Any) -> Tensor:
    sizes = table.shape if table.shapeSignature is None else table.shapeSignature
    shape = [] if sizes is None else list(map(int, sizes))
    dtype, data = _TYPES[table.type], model.buffers[table.buffer].data
    name = re.sub(r"#\d+$", "", _text(table.name))
    tensor = Tensor(shape if shape or table.hasRank else None, dtype, name)
    tensor.is_variable, tensor.sparsity = table.isVariable, table.sparsity
    if data is not None:
        is_whole = len(data) == math.prod(shape) * _ITEM_BYTES.get(dtype, -1)
        tensor.data = data.view(dtype.lower()).reshape(shape) if is_whole else data
    found = table.quantization
    if blocks := found and found.details:
        scales = _read_tensor(model, subgraph, subgraph.tensors[blocks.scales]).data
        tensor.rounding = Rounding(np.asarray(scales), block_size=blocks.blockSize)
    elif found and found.scale is not None and len(found.scale):
        tensor.rounding = Rounding(found.scale, int(found.zeroPoint[0]), found.quantizedDimension)
    return tensor


def _text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")
