"""Size, quality, time and memory of exported files in their own runtimes, beside the peers'.

It needs keras-hub, onnx-ir, scikit-image, scikit-learn, and WikiText-2's valid.txt and test.txt.
ai-edge-quantizer needs an environment of its own, whose Python is given with --peer. The files and
their qualities are kept in the work folder. Time and memory are measured anew in each run.
"""

import argparse
import json
import pathlib
import resource
import statistics
import sys
import time

import _common
import _shipped_models as models
import numpy as np

ROUNDS = 5
# Within a round the files take this many short turns, so that a slow moment falls on all of them.
TURNS, TURN_SECONDS = 20, 0.05
# Rows for the language model are judged on this many sequences, unless --full names them.
SEQUENCES = 8
PEER_INPUTS = 128
# A recipe that asks for more than this fails by itself, and leaves the machine alone.
PEER_MEMORY = 12 * 2**30
LITERT_RECIPES = "int8", "int4-octav", "int4-blocks", "int4-blocks-gptq"
ONNX_RECIPES = "int8", "int4-blocks"


def prepare(folder, name, wikitext):
    """Writes the test data, the float model's outputs, and the compressed model."""
    import weightbook as wb

    subject = models.SUBJECTS[name]
    model, _, calibration, test = subject.load(wikitext)
    np.savez(f"{folder}/test.npz", **test)
    if subject.quality != "perplexity":
        x = test.get("images", test)
        np.save(f"{folder}/expected.npy", model.predict(x, verbose=0))
    start = time.perf_counter()
    small = wb.compress(model, runtime="litert", calibration_data=calibration, **subject.goal)
    seconds = time.perf_counter() - start
    wb.export.save_packed(small, f"{folder}/small.safetensors")
    return seconds


def export(folder, name, wikitext, kind):
    """The grids are the same for both runtimes, so one compressed model gives both files."""
    import weightbook as wb

    model, signature, calibration, _ = models.SUBJECTS[name].load(wikitext)
    if kind == "weightbook":
        wb.export.load_packed(f"{folder}/small.safetensors", model)
    named = calibration if isinstance(calibration, dict) else {"images": calibration}
    np.savez(f"{folder}/calibration.npz", **{key: x[:PEER_INPUTS] for key, x in named.items()})
    options = {"input_signature": [signature], "calibration_data": calibration}
    reports = [
        wb.export.save_litert(model, f"{folder}/{kind}.tflite", **options),
        wb.export.save_onnx(model, f"{folder}/{kind}.onnx", **options),
    ]
    return [str(report) for report in reports]


def quantize_litert(folder, recipe):
    from ai_edge_quantizer import algorithm_manager, qtyping, quantizer

    resource.setrlimit(resource.RLIMIT_AS, (PEER_MEMORY, PEER_MEMORY))
    peer = quantizer.Quantizer(f"{folder}/float.tflite")
    names, ops = algorithm_manager.AlgorithmName, qtyping.TFLOperationName
    # An op that a later rule cannot have, such as a convolution in blocks, keeps these 8 bits.
    peer.add_dynamic_config(".*", ops.ALL_SUPPORTED, 8)
    if recipe == "int4-octav":
        peer.add_dynamic_config(".*", ops.ALL_SUPPORTED, 4, algorithm_key=names.OCTAV)
    elif recipe != "int8":
        algorithm = names.GPTQ if "gptq" in recipe else names.MIN_MAX_UNIFORM_QUANT
        blocks = qtyping.QuantGranularity.BLOCKWISE_32
        peer.add_dynamic_config(".*", ops.FULLY_CONNECTED, 4, blocks, algorithm)
    ranges = None
    if peer.need_calibration:
        data = dict(np.load(f"{folder}/calibration.npz"))
        count = min(map(len, data.values()))
        inputs = [{key: x[i : i + 1] for key, x in data.items()} for i in range(count)]
        ranges = peer.calibrate({"serving_default": inputs}, num_threads=1)
    pathlib.Path(f"{folder}/peer-{recipe}.tflite").write_bytes(
        peer.quantize(ranges).quantized_model
    )


def quantize_onnx(folder, recipe):
    import onnxruntime
    from onnxruntime import quantization
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    resource.setrlimit(resource.RLIMIT_AS, (PEER_MEMORY, PEER_MEMORY))
    source, path = f"{folder}/folded.onnx", f"{folder}/peer-{recipe}.onnx"
    # The quantizers pass over a weight that is transposed in the graph, unless that is folded.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = source
    no_gemm = ["MatMulAddFusion"]  # The 4-bit quantizer takes only MatMul.
    onnxruntime.InferenceSession(f"{folder}/float.onnx", options, disabled_optimizers=no_gemm)
    if recipe == "int8":
        return quantization.quantize_dynamic(
            source, path, weight_type=quantization.QuantType.QUInt8
        )
    config = nbits.DefaultWeightOnlyQuantConfig(
        32, accuracy_level=4, op_types_to_quantize=("MatMul", "Gather")
    )
    peer = nbits.MatMulNBitsQuantizer(source, algo_config=config)
    peer.process()
    peer.model.save_model_to_file(path)


def load(path):
    """Returns a function from inputs to the output, on one thread, and the memory before it."""
    if path.endswith(".onnx"):
        import onnxruntime

        before, options = _common.memory_mb("VmRSS"), onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        return lambda x: session.run(None, x)[0], before
    from ai_edge_litert.interpreter import Interpreter

    before = _common.memory_mb("VmRSS")
    serve = Interpreter(path, num_threads=1).get_signature_runner("serving_default")
    return lambda x: serve(**x)["output_0"], before


def one_input(folder):
    x = {name: each[:1].copy() for name, each in np.load(f"{folder}/test.npz").items()}
    if "segment_ids" not in x and "token_ids" in x:
        x = {name: each[:, : models.SHORT_INPUT].copy() for name, each in x.items()}
    return x


def milliseconds(folder, files):
    """Each file's median time for one input."""
    x, runs = one_input(folder), [load(f"{folder}/{file}")[0] for file in files]
    times = [[] for _ in files]
    for _ in range(TURNS):
        for run, own in zip(runs, times, strict=True):
            run(x)  # The other files have pushed this one out of the caches.
            end = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < end:
                run(x)
                own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own) for own in times]


def megabytes(folder, file):
    """The memory that loading the file and running it add."""
    x = one_input(folder)
    _common.release_free_memory()
    _common.reset_peak_memory()
    run, before = load(f"{folder}/{file}")
    for _ in range(5):
        run(x)
    return _common.memory_mb() - before


def quality(folder, name, file, count):
    kind, test = models.SUBJECTS[name].quality, dict(np.load(f"{folder}/test.npz"))
    expected = None if kind == "perplexity" else np.load(f"{folder}/expected.npy")
    run, scores = load(f"{folder}/{file}")[0], []
    for i in range(len(next(iter(test.values()))))[:count]:
        x = {key: each[i : i + 1] for key, each in test.items()}
        scores.append(models.score(kind, run(x), x, None if expected is None else expected[i]))
    return float(np.exp(np.mean(scores)) if kind == "perplexity" else np.mean(scores))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", help="the folder of valid.txt and test.txt")
    parser.add_argument("work", type=pathlib.Path, help="a folder for the files")
    parser.add_argument("--peer", required=True, help="a Python that has ai-edge-quantizer")
    parser.add_argument("--models", nargs="*", choices=models.SUBJECTS, default=models.SUBJECTS)
    parser.add_argument("--full", nargs="*", default=[], help="files to judge on all of test.txt")
    arguments = parser.parse_args()
    _common.print_machine()
    for name in arguments.models:
        report(name, arguments)


def report(name, arguments):
    folder = arguments.work / name
    folder.mkdir(parents=True, exist_ok=True)

    def once(label, function, *given, **options):
        """Runs a step, unless the work folder has its result already."""
        path = folder / f"{label}.json"
        if not path.exists():
            path.write_text(
                json.dumps(_common.in_process(function, str(folder), *given, **options))
            )
        return json.loads(path.read_text())

    seconds = once("prepare", prepare, name, arguments.wikitext)
    print(f"\n{name}: compress took {seconds:.0f} s")
    once("float", export, name, arguments.wikitext, "float")
    print(*once("weightbook", export, name, arguments.wikitext, "weightbook"), sep="\n")

    kind = models.SUBJECTS[name].quality
    for suffix, recipes, quantize, python in (
        ("tflite", LITERT_RECIPES, quantize_litert, arguments.peer),
        ("onnx", ONNX_RECIPES, quantize_onnx, sys.executable),
    ):
        files = [f"float.{suffix}", f"weightbook.{suffix}"]
        for recipe in recipes:
            file = f"peer-{recipe}.{suffix}"
            try:
                once(file, quantize, recipe, python=python)
                files.append(file)
            except SystemExit as failure:
                if recipe == "int8":  # Every ratio needs it.
                    raise
                print(f"\n{file} could not be made: {str(failure).splitlines()[-1]}")
        rounds = [_common.in_process(milliseconds, str(folder), files) for _ in range(ROUNDS)]
        times = np.transpose(rounds)
        _common.print_header(
            "", "size", kind, "ms", "time over float", "over the peer's int8", "memory"
        )
        for file, own in zip(files, times, strict=True):
            count = SEQUENCES if kind == "perplexity" else None
            _common.print_row(
                file,
                f"{(folder / file).stat().st_size / 1e6:.1f} MB",
                f"{once(f'quality-{file}', quality, name, file, count):.4g}",
                f"{np.median(own):.1f}",
                _common.median_and_range(own / times[0]),
                _common.median_and_range(own / times[2]),
                f"{_common.in_process(megabytes, str(folder), file):.0f} MB",
            )
    for file in arguments.full if kind == "perplexity" else ():
        print(f"All of test.txt, {file}: {once(f'full-{file}', quality, name, file, None):.2f}")


if __name__ == "__main__":
    main()
