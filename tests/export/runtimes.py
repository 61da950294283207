"""Runs exported files on their stock runtimes. This imports neither weightbook nor Keras."""

import collections
import importlib.util

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import TensorType
from ai_edge_litert.tools import flatbuffer_utils


def error(actual, expected):
    return np.linalg.norm(actual - np.asarray(expected)) / np.linalg.norm(expected)


def litert_ops(path):
    """How many of each op the file has, and the same for those that XNNPACK does not take."""
    interpreter = Interpreter(model_path=str(path))
    interpreter.allocate_tensors()
    ops = interpreter._get_ops_details()
    own = [op for op in ops if op["op_name"] != "DELEGATE"]
    # An op that stays outside the delegate has a result that is still part of the plan.
    parts = [op for op in ops if op["op_name"] == "DELEGATE"]
    makers = {int(i): op for op in own for i in op["outputs"]}
    taken = set()
    for part in parts:
        unvisited = list(map(int, part["outputs"]))
        while unvisited:
            if (op := makers.get(unvisited.pop())) and op["index"] not in taken:
                taken.add(op["index"])
                unvisited += [int(i) for i in op["inputs"] if i not in part["inputs"]]
    left = (op["op_name"] for op in own if op["index"] not in taken)
    return collections.Counter(op["op_name"] for op in own), collections.Counter(left)


def _products(path):
    """The file, and the tensors that each product reads: its input and its weight."""
    model = flatbuffer_utils.read_model(str(path))
    products = "FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"
    for graph in model.subgraphs:
        for op in graph.operators:
            if flatbuffer_utils.opcode_to_name(model, op.opcodeIndex) in products:
                yield model, *(graph.tensors[i] for i in op.inputs[:2])


def litert_products(path):
    """How many products have each pair of types, for their input and their weight."""
    types = {code: name.lower() for name, code in vars(TensorType).items() if name.isupper()}
    return collections.Counter((types[x.type], types[w.type]) for _, x, w in _products(path))


def litert_kernels(path):
    """The int8 values and the scales of each product."""
    for model, _, weight in _products(path):
        yield np.frombuffer(model.buffers[weight.buffer].data, np.int8), weight.quantization.scale


def run_onnx(path, x):
    """The outputs by name, for the whole batch at once."""
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path))
    inputs = x if isinstance(x, dict) else {session.get_inputs()[0].name: x}
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def onnx_ops(path):
    import onnx

    return collections.Counter(node.op_type for node in onnx.load(str(path)).graph.node)


def skip_without_micro(test):
    if not importlib.util.find_spec("tflite_micro"):
        test.skipTest("tflite-micro has no wheel for this Python.")


def fused_onnx_graph(path):
    """The graph as ONNX Runtime runs it."""
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = f"{path}.fused.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(path, options)
    return onnx.load(options.optimized_model_filepath).graph


def run_micro(path, x, arena_size=2**20):
    from tflite_micro import runtime

    interpreter, outputs = runtime.Interpreter.from_file(str(path), arena_size=arena_size), []
    for example in x:
        interpreter.set_input(example[None], 0)
        interpreter.invoke()
        outputs.append(interpreter.get_output(0).copy())
    return np.concatenate(outputs)


def run_litert(path, x):
    """The outputs in the order of their names, from one example at a time."""
    serve = Interpreter(model_path=str(path)).get_signature_runner()
    details = serve.get_input_details()
    inputs = x if isinstance(x, dict) else dict.fromkeys(details, x)
    results = [
        serve(**{name: inputs[name][i : i + 1].astype(d["dtype"]) for name, d in details.items()})
        for i in range(len(next(iter(inputs.values()))))
    ]
    return [np.concatenate([result[name] for result in results]) for name in sorted(results[0])]
