"""The files that shipping.py compares with: the stock converters', and each quantizer's."""

import pathlib
import resource
import subprocess
import sys
from unittest import mock

import numpy as np

# For each runtime: dynamic int8, static int8, and then those of 4 bits.
RECIPES = {
    "litert": (
        *("int8", "int8-static", "int4-static", "int4-octav", "int4-hadamard"),
        *("int4-blocks", "int4-blocks-gptq"),
    ),
    "onnx": ("int8", "int8-static", "int4-static", "int4-blocks"),
}
CALIBRATION_INPUTS = 128
# A recipe that asks for more than this fails by itself, and leaves the machine alone.
MEMORY = 12 * 2**30


def convert(function, inputs, folder):
    """Writes a SavedModel and float.tflite. `inputs` has each one's shape and type, by name."""
    import tensorflow as tf

    specs = {name: tf.TensorSpec(*each, name) for name, each in inputs.items()}
    own = tf.nn.gelu

    def gelu(x, approximate=False):  # TensorFlow writes it with Erfc, which tf2onnx lacks.
        return own(x, True) if approximate else 0.5 * x * (1 + tf.math.erf(x / 2**0.5))

    tf.config.run_functions_eagerly(True)  # tf2onnx cannot open Keras's grouped convolution else.
    try:
        with mock.patch.object(tf.nn, "gelu", gelu):
            traced = tf.function(lambda x: {"y": function(x)}).get_concrete_function(specs)
        root = tf.Module()
        root.weights = list(traced.variables)
        tf.saved_model.save(root, saved := f"{folder}/saved", traced)
    finally:
        tf.config.run_functions_eagerly(False)
    converter = tf.lite.TFLiteConverter.from_saved_model(saved)
    pathlib.Path(folder, "float.tflite").write_bytes(converter.convert())


def convert_to_onnx(folder):
    """Writes float.onnx, from the SavedModel of `convert`."""
    import onnxruntime

    saved = f"{folder}/saved"
    command = "-m", "tf2onnx.convert", "--saved-model", saved, "--opset", "18", "--output"
    subprocess.run([sys.executable, *command, f"{folder}/unfolded.onnx"], check=True)
    # The quantizers pass over a weight that is transposed in the graph, unless that is folded.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = f"{folder}/float.onnx"
    no_gemm = ["MatMulAddFusion"]  # The 4-bit quantizer takes only MatMul.
    onnxruntime.InferenceSession(f"{folder}/unfolded.onnx", options, disabled_optimizers=no_gemm)


def quantize(folder, runtime, recipe, path):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    data = dict(np.load(f"{folder}/calibration.npz"))
    count = min(CALIBRATION_INPUTS, *map(len, data.values()))
    inputs = [{name: x[i : i + 1] for name, x in data.items()} for i in range(count)]
    (for_litert if runtime == "litert" else for_onnx)(folder, recipe, inputs, path)


def for_litert(folder, recipe, inputs, path):
    from litert_quantizer import algorithm_manager, qtyping, quantizer

    peer, bits = quantizer.Quantizer(f"{folder}/float.tflite"), int(recipe[3])
    names, ops = algorithm_manager.AlgorithmName, qtyping.TFLOperationName
    # An op that a later rule cannot have, such as a convolution in blocks, keeps these 8 bits.
    if "static" in recipe:
        for own in dict.fromkeys([8, bits]):
            peer.add_static_config(".*", ops.ALL_SUPPORTED, 8, own)
        for port in ops.INPUT, ops.OUTPUT:
            peer.update_quantization_recipe(".*", port, algorithm_key=names.NO_QUANTIZE)
    else:
        peer.add_dynamic_config(".*", ops.ALL_SUPPORTED, 8)
    if "octav" in recipe:
        peer.add_dynamic_config(".*", ops.ALL_SUPPORTED, 4, algorithm_key=names.OCTAV)
    elif "hadamard" in recipe:
        rotation = names.DECOMPOSED_HADAMARD_ROTATION
        peer.add_dynamic_config(".*", ops.FULLY_CONNECTED, 4, algorithm_key=rotation)
    elif "blocks" in recipe:
        algorithm = names.GPTQ if "gptq" in recipe else names.MIN_MAX_UNIFORM_QUANT
        blocks = qtyping.QuantGranularity.BLOCKWISE_32
        peer.add_dynamic_config(".*", ops.FULLY_CONNECTED, 4, blocks, algorithm)
    ranges = None
    if peer.need_calibration:
        ranges = peer.calibrate({"serving_default": inputs}, num_threads=1)
    pathlib.Path(path).write_bytes(peer.quantize(ranges).quantized_model)


def for_onnx(folder, recipe, inputs, path):
    from onnxruntime import quantization
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return inputs.pop() if inputs else None

    source, types = f"{folder}/float.onnx", quantization.QuantType
    if recipe == "int8":
        quantization.quantize_dynamic(source, path, weight_type=types.QUInt8)
    elif "static" in recipe:
        weights = types.QInt8 if recipe == "int8-static" else types.QInt4
        # Its guide asks for 7 bits on a processor without VNNI, where 8 can overflow.
        narrow = weights == types.QInt8 and "vnni" not in pathlib.Path("/proc/cpuinfo").read_text()
        options = {"activation_type": types.QUInt8, "weight_type": weights, "reduce_range": narrow}
        quantization.quantize_static(source, path, Reader(), per_channel=True, **options)
    else:
        config = nbits.DefaultWeightOnlyQuantConfig(
            32, accuracy_level=4, op_types_to_quantize=("MatMul", "Gather")
        )
        peer = nbits.MatMulNBitsQuantizer(source, algo_config=config)
        peer.process()
        peer.model.save_model_to_file(path)
