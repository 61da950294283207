"""The converters, for a `Child`. Each takes and leaves its model in files."""

import json
import pathlib
import sys
from typing import Any

import numpy as np


class LiteRTConverter:
    """TensorFlow's converter, from a SavedModel to built-in ops."""

    def __init__(self) -> None:
        import tensorflow  # noqa: F401  (This takes seconds, which `Child.start` can hide.)

    def convert(self, folder: str, path: str, signatures: list[str]) -> None:
        import tensorflow as tf

        converter = tf.lite.TFLiteConverter.from_saved_model(folder, signatures)
        pathlib.Path(path).write_bytes(converter.convert())


class MicroCompressor:
    """LiteRT Micro's own tool, which replaces int8 tensors by indices and lookup tables."""

    def compress(self, path: str, tensors: list[tuple[int, int, bool]]) -> None:
        """Each of `tensors` is its index, its bits, and whether each channel has a table."""
        from tflite_micro import compression

        builder = compression.SpecBuilder()
        for index, bits, by_channel in tensors:
            mode = compression.spec.PerChannel(0) if by_channel else compression.spec.PerTensor()
            builder.add_tensor(0, index).with_lut(bits, mode)
        data = compression.compress(pathlib.Path(path).read_bytes(), builder.build())
        pathlib.Path(path).write_bytes(data)


class OnnxConverter:
    """tf2onnx. It logs the ops that it does not know, and leaves them in the graph."""

    # tf2onnx would take an Einsum apart into many ops. Under this name it is left alone, for the
    # caller to rename.
    KEPT_EINSUM = "KeptEinsum"

    def __init__(self) -> None:
        import tf2onnx  # noqa: F401  (This takes seconds, which `Child.start` can hide.)

    def convert(self, folder: str, path: str, signature: str, opset: int) -> None:
        from tf2onnx import convert, handler

        own = {"Einsum": self._keep_einsum, "Erfc": _erfc, "FloorDiv": _floor, "FloorMod": _floor}
        own |= {"FakeQuantWithMinMaxVars": _fake_quant, "Bitcast": _bitcast}
        own |= {"PyFuncStateless": _carried}
        for op, function in own.items():
            handler.tf_op(op).register_compat_handler(function, opset)
        # Only the command reads a SavedModel, with its lookup tables.
        sys.argv[1:] = "--saved-model", folder, "--output", path, "--opset", str(opset)
        sys.argv += "--signature_def", signature
        convert.main()

    def _keep_einsum(self, graph: Any, node: Any, **_: Any) -> None:
        node.type = self.KEPT_EINSUM
        del node.attr["N"]


def _bitcast(graph: Any, node: Any, **_: Any) -> None:
    """From an int64 to its two int32 halves, or back. A clustered table's hashes need that."""
    from onnx import TensorProto

    def constant(name: str, values: list[int], dtype: str = "int64") -> str:
        return graph.make_const(f"{node.name}/{name}", np.array(values, dtype)).output[0]

    def cast(x: str, dtype: int) -> str:
        return graph.make_node("Cast", [x], {"to": dtype}).output[0]

    (x,), wanted = node.input, node.get_attr_int("type")
    node.attr.clear()
    if (graph.get_dtype(x), wanted) == (TensorProto.INT64, TensorProto.INT32):
        column = cast(_apply(graph, "Unsqueeze", x, constant("axes", [-1])), TensorProto.UINT64)
        shifts = constant("shifts", [0, 32], "uint64")
        halves = graph.make_node("BitShift", [column, shifts], {"direction": "RIGHT"}).output[0]
        node.set_attr("to", wanted)
        _become(graph, node, "Cast", halves)
    elif (graph.get_dtype(x), wanted) == (TensorProto.INT32, TensorProto.INT64):
        halves = cast(cast(x, TensorProto.UINT32), wanted)
        _become(graph, node, "MatMul", halves, constant("factors", [1, 2**32]))
    else:
        raise ValueError("ONNX has no op for tf.bitcast between these types.")


def _carried(graph: Any, node: Any, **_: Any) -> None:
    """A node that TensorFlow has no op for. The token has its type and its attributes."""
    attributes = json.loads(node.get_attr_str("token"))
    node.attr.clear()
    node.type = attributes.pop("op")
    for name, value in attributes.items():
        node.set_attr(name, value)


def _erfc(graph: Any, node: Any, **_: Any) -> None:
    """1 - erf(x). TensorFlow's GELU needs it."""
    one = graph.make_const(f"{node.name}/one", np.ones((), "float32")).output[0]
    erf = _apply(graph, "Erf", *node.input)
    _become(graph, node, "Sub", _apply(graph, "CastLike", one, erf), erf)


def _fake_quant(graph: Any, node: Any, **_: Any) -> None:
    """With the range shifted, as TensorFlow does, so that zero is exact. tf2onnx's own is not."""
    low, high = (np.float32(each.get_tensor_value()) for each in node.inputs[1:])
    scale = (high - low) / np.float32(255)
    zero = np.floor(np.clip(-low / scale, 0, 255) + 0.5)
    grid = [
        graph.make_const(f"{node.name}/{dtype}", np.array(value, dtype)).output[0]
        for value, dtype in [(scale, "float32"), (zero, "uint8")]
    ]
    node.attr.clear()
    integers = _apply(graph, "QuantizeLinear", node.input[0], *grid)
    _become(graph, node, "DequantizeLinear", integers, *grid)


def _floor(graph: Any, node: Any, **_: Any) -> None:
    """FloorDiv and FloorMod. tf2onnx's own round a negative integer the wrong way."""
    from tf2onnx import utils

    (x, y), is_mod = node.input, node.type == "FloorMod"
    if np.issubdtype(utils.map_onnx_to_numpy_type(graph.get_dtype(x)), np.integer):
        multiple = _apply(graph, "Sub", x, _apply(graph, "Mod", x, y))
        _become(graph, node, *(("Mod", x, y) if is_mod else ("Div", multiple, y)))
    elif is_mod:
        quotient = _apply(graph, "Floor", _apply(graph, "Div", x, y))
        _become(graph, node, "Sub", x, _apply(graph, "Mul", quotient, y))
    else:
        _become(graph, node, "Floor", _apply(graph, "Div", x, y))


def _apply(graph: Any, op: str, *inputs: str) -> str:
    return graph.make_node(op, list(inputs)).output[0]


def _become(graph: Any, node: Any, op: str, *inputs: str) -> None:
    node.type = op
    graph.replace_inputs(node, list(inputs))
