"""Size, latency and memory of exported files at k=16, beside the dense and int8 ones."""

import contextlib
import functools
import gc
import os
import pathlib
import re
import tempfile
import threading
import zlib

import _common
import _models
import _processes
import _timing
import numpy as np
from _common import size

SHAPES = {"MLP": (784,), "MobileNetV2": (224, 224, 3)}
RUNNABLE = ["dense.tflite", "int8.tflite", "dynamic.tflite", "packed.tflite"]
RUNNABLE += ["dense_saved", "packed_saved"]


def build(keras, name):
    keras.utils.set_random_seed(0)
    if name == "MLP":
        return _models.mlp(keras)
    model, rng = keras.applications.MobileNetV2(weights=None), np.random.default_rng(0)
    # A trained BatchNorm has a different scale for each channel, which the exporter folds
    # into the kernel before it. That makes packing harder, so the random model imitates it.
    for variable in model.weights:
        if variable.name in ("gamma", "beta", "moving_mean", "moving_variance"):
            variable.assign_add(rng.uniform(0, 0.5, variable.shape))
    return model


def write(name, folder):
    import keras

    import weightbook as wb

    folder, model = pathlib.Path(folder), build(keras, name)
    clustered = wb.cluster_weights(model, 16)
    stripped = wb.strip_clustering(clustered)
    stripped.save(folder / "stripped.keras")
    # tfmot has no packed format, so its users zip the stripped model.
    (folder / "stripped.keras.zip").write_bytes(
        zlib.compress((folder / "stripped.keras").read_bytes())
    )
    stripped.export(folder / "dense_saved", verbose=False)
    wb.export.save_checkpoint(clustered, folder / "checkpoint" / "model")
    wb.export.save_packed(clustered, folder / "packed.safetensors")
    wb.export.save_packed(clustered, folder / "entropy_coded.safetensors", entropy_coding=True)
    wb.export.save_saved_model(clustered, folder / "packed_saved")
    wb.export.save_litert(clustered, folder / "packed.tflite")
    wb.export.save_litert(clustered, folder / "dense.tflite", encoding="dense")
    dynamic = folder / "dynamic.tflite"
    wb.export.save_litert(clustered, dynamic, encoding="int8", activations="dynamic")
    (folder / "dynamic.tflite.zip").write_bytes(zlib.compress(dynamic.read_bytes()))
    x = np.random.default_rng(0).random((8, *SHAPES[name]))
    wb.export.save_litert(clustered, folder / "int8.tflite", encoding="int8", calibration_data=x)
    return 4 * model.count_params()


def run(path, shape, repeats):
    """Returns the ms to load and run once, the ms of a later run, and the MB held and at peak."""
    x = np.random.default_rng(0).random(shape, "float32")
    if path.endswith(".tflite"):
        from ai_edge_litert.interpreter import Interpreter

        def load():
            serve = Interpreter(model_path=path, num_threads=1).get_signature_runner()
            (name,) = serve.get_input_details()
            return lambda: serve(**{name: x})
    else:
        import tensorflow as tf

        x = tf.constant(x)

        def load():
            loaded = tf.saved_model.load(path)
            return lambda: loaded.serve(x)

    before, watch = _common.memory_mb("VmRSS"), _timing.Stopwatch()
    infer = load()
    infer()
    first = watch.seconds()
    latency = _timing.median(_timing.seconds(infer) for _ in range(repeats))
    held, peak = (_common.memory_mb(field) - before for field in ("VmRSS", "VmHWM"))
    return {"load": 1e3 * first, "latency": 1e3 * latency, "memory": held, "peak": peak}


def packing_memory(action, width, folder):
    """The rise in peak memory during one call, children included, over the dense model's size."""
    import keras

    import weightbook as wb

    def job(width):
        path = f"{folder}/{width}"
        if action == "load_packed":
            return lambda: wb.export.load_packed(f"{path}.safetensors")
        if action == "keras.saving.load_model":
            return lambda: keras.saving.load_model(f"{path}.keras")
        if action in ("save_litert", "save_onnx"):
            small = wb.compress(_models.mlp(keras, width), bits=4, runtime="litert", in_place=True)
            return lambda: getattr(wb.export, action)(small, f"{path}.{action}")
        model = wb.cluster_weights(_models.mlp(keras, width), 16, "linear", in_place=True)
        if action == "save_packed":
            return lambda: wb.export.save_packed(model, f"{path}.safetensors")
        stripped = wb.strip_clustering(model)
        if action == "Model.save":
            return lambda: stripped.save(f"{path}.keras")
        return lambda: wb.export.save_packed(stripped, f"{path}.safetensors")

    if not _common.is_tiny():
        job(400)()  # A small model goes first, so that loading code is not counted.
    call = job(width)
    gc.collect()
    _common.release_free_memory()
    _common.reset_peak_memory()
    before, totals, done = _common.memory_mb("VmRSS"), [0], threading.Event()

    def watch():
        while not done.wait(0.005):
            totals.append(_common.memory_mb("VmRSS") + memory_of_children())

    threading.Thread(target=watch).start()
    try:
        call()
    finally:
        done.set()
    return (max(_common.memory_mb(), *totals) - before) / (4e-6 * (width * (width + 796) + 10))


def memory_of_children():
    """In MB, without the pages of libraries and other files, which they share."""
    total = 0
    for path in pathlib.Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError, TypeError):  # It may have just ended.
            if f"\nPPid:\t{os.getpid()}\n" in (status := path.read_text()):
                total += int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * 1024e-6
    return total


def size_of(path):
    return sum(p.stat().st_size for p in [path, *path.rglob("*")] if p.is_file())


def print_runs(folder, shape, rounds, repeats):
    contenders = {
        file: functools.partial(_processes.in_process, run, f"{folder}/{file}", shape, repeats)
        for file in RUNNABLE
    }
    results = _timing.take_turns(contenders, rounds)
    for file, own in results.items():
        dense = results["dense.tflite" if file.endswith(".tflite") else "dense_saved"]
        first, latency, memory, peak = map(_timing.median, own.values())
        times = f"{first:.0f} ms", f"{latency:.2f} ms"
        ratio = _timing.ratio(own["latency"], dense["latency"])
        _common.print_row(file, shape[0], *times, ratio, f"{memory:.0f} MB", f"{peak:.0f} MB")


def main():
    parser = _common.parser(__doc__)
    models, widths = size((list(SHAPES), [2048, 7250]), tiny=(["MLP"], [32]))
    parser.add_argument("--models", nargs="*", choices=list(SHAPES), default=models)
    parser.add_argument("--widths", nargs="*", type=int, default=widths, help="for memory")
    parser.add_argument(
        "--rounds", type=int, default=size(3, tiny=1), help="processes for each timing"
    )
    parser.add_argument(
        "--repeats", type=int, default=size(50, tiny=3), help="inferences in each process"
    )
    arguments = parser.parse_args()

    _common.print_machine()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            dense = _processes.in_process(write, name, folder)
            _common.print_header(f"{name}: {dense / 1e6:.2f} MB in float32", "size", "smaller")
            for path in sorted(pathlib.Path(folder).iterdir(), key=size_of):
                own = size_of(path)
                _common.print_row(path.name, f"{own / 1e6:.2f} MB", f"{dense / own:.2f}x")
            _common.print_header(name, "batch", "load", "latency", "x dense", "memory", "peak")
            for batch in [1, 32] if name == "MLP" else [1]:
                print_runs(folder, [batch, *SHAPES[name]], arguments.rounds, arguments.repeats)

    _common.print_header("extra memory, x dense", *(f"MLP of width {w}" for w in arguments.widths))
    with tempfile.TemporaryDirectory() as folder:
        exports = size(["save_litert", "save_onnx"], tiny=["save_litert"])
        saving = "save_packed, stripped", "save_packed", "Model.save", *exports
        for action in *saving, "load_packed", "keras.saving.load_model":
            ratios = [
                _processes.in_process(packing_memory, action, w, folder) for w in arguments.widths
            ]
            _common.print_row(action, *(f"{ratio:.2f}" for ratio in ratios))


if __name__ == "__main__":
    main()
