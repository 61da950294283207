"""Runs exported files on their stock runtimes. This imports neither weightbook nor Keras."""

import collections
import importlib.util
import json
import pathlib
import re

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import TensorType
from ai_edge_litert.tools import flatbuffer_utils

# The runtime fuses DequantizeLinear with the product after it.
_ONNX_INTEGER_OPS = {
    *("MatMulNBits", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "DequantizeLinear"),
    *("GatherBlockQuantized", "Gather"),
}


def error(actual, expected):
    return np.linalg.norm(actual - np.asarray(expected)) / np.linalg.norm(expected)


def assert_compressed(test, path, keys, integer=()):
    """Reads the file itself, and fails unless it stores each of these weights as narrow integers.

    `path` is a file for LiteRT, LiteRT Micro or ONNX Runtime, or a folder of ONNX files. The keys
    in `integer` must also go to kernels that compute with those integers.

    LiteRT stores a small free codebook as floats, unless within `helpers.packing_everything()`.
    A file for Micro has no names, so all of its matrices must be in integer kernels.
    """
    test.assertNotEmpty(keys)
    path, states = pathlib.Path(path), collections.defaultdict(set)
    for file in sorted(path.glob("*.onnx")) if path.is_dir() else [path]:
        read = _litert_weights if file.read_bytes()[4:8] == b"TFL3" else _onnx_weights
        for key, state in read(file):
            states[key].add(state)
    if set(states) == {""}:
        test.assertEqual(states[""], {"integer"}, "the matrices of a file for Micro")
        return
    for key in {*keys, *integer}:
        allowed = {"integer"} if key in integer else {"integer", "decoded"}
        found = states[key] or {"missing"}
        test.assertLessEqual(found, allowed, f"{key} is {' and '.join(sorted(found))} in the file")


def assert_saved_model_compressed(test, folder):
    """Fails unless the SavedModel has indices, which are its only variables of bytes."""
    import tensorflow as tf

    variables = tf.train.load_checkpoint(f"{folder}/variables/variables")
    test.assertIn(tf.uint8, variables.get_variable_to_dtype_map().values())


def _litert_weights(path):
    """The name of each constant or decoded matrix that an op reads, and the state that it is in."""
    model, decoded = flatbuffer_utils.read_model(str(path)), set()
    # The subgraph that fills the variables is the last.
    for graph in reversed(model.subgraphs):
        from_bytes = {i for i, x in enumerate(graph.tensors or []) if x.type == TensorType.UINT8}
        variables, results = {}, set()
        for op in graph.operators or []:
            name = flatbuffer_utils.opcode_to_name(model, op.opcodeIndex)
            inputs = [i for i in ([] if op.inputs is None else op.inputs) if i >= 0]
            if name == "VAR_HANDLE":
                variables[op.outputs[0]] = op.builtinOptions.sharedName
            elif name == "ASSIGN_VARIABLE" and inputs[1] in from_bytes:
                decoded.add(variables[inputs[0]])
            elif name == "READ_VARIABLE":
                state = "decoded" if variables.get(inputs[0]) in decoded else "float"
                yield _key_of(graph.tensors[op.outputs[0]]), state
            elif name == "CUSTOM":  # Micro's DECODE, whose results are the weights.
                results.update(op.outputs)
                continue
            elif from_bytes.intersection(inputs):
                from_bytes.update(() if op.outputs is None else op.outputs)
            for i in inputs:
                x = graph.tensors[i]
                is_stored = i in results or model.buffers[x.buffer].data is not None
                is_matrix = is_stored and (x.name or np.count_nonzero(np.array(x.shape) > 1) > 1)
                if is_matrix and x.type in (TensorType.INT8, TensorType.INT4, TensorType.INT2):
                    yield _key_of(x), "decoded" if name == "DEQUANTIZE" else "integer"
                elif is_matrix and x.type == TensorType.FLOAT32:
                    yield _key_of(x), "float"


def _key_of(tensor):
    return re.sub(r"#\d+$", "", (tensor.name or b"").decode())


def _onnx_weights(path):
    """The key in each node's note, and the state of the constants that the node reads."""
    import onnx

    graph = onnx.load(str(path), "protobuf", load_external_data=False).graph
    narrow = onnx.TensorProto.INT8, onnx.TensorProto.UINT8
    # For each tensor that comes from constants alone, whether one of those holds bytes.
    from_bytes = {x.name: x.data_type in narrow and bool(x.dims) for x in graph.initializer}

    def visit(nodes):
        for node in nodes:
            has_bytes = any(from_bytes.get(x) for x in node.input)
            if all(x in from_bytes for x in node.input):
                from_bytes.update(dict.fromkeys(node.output, has_bytes))
            if node.doc_string.startswith("["):
                state = "integer" if node.op_type in _ONNX_INTEGER_OPS else "decoded"
                yield json.loads(node.doc_string)[0], state if has_bytes else "float"
            for attribute in node.attribute:
                yield from visit(attribute.g.node)

    return visit(graph.node)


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
