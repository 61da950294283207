"""Helpers that the benchmarks share: fresh processes, memory readings and Markdown tables.

Each measurement runs in a process of its own, for two reasons. Peak memory is counted for a whole
process, and importing tfmot switches `tf.keras` to Keras 2 for the rest of the process.
"""

import ctypes
import importlib.metadata
import json
import os
import pathlib
import platform
import re
import statistics
import subprocess
import sys


def in_process(function, *arguments, python=sys.executable, **environment):
    """Calls a function of the running script in a new process, and returns its JSON result."""
    script = pathlib.Path(sys.modules["__main__"].__file__)
    program = (
        "import json, runpy, sys; sys.path[0] = sys.argv[1];"  # In place of the working folder.
        "sys.modules['jax'] = None;"  # TensorFlow would import JAX, which uses memory.
        "print(json.dumps(runpy.run_path(sys.argv[2])[sys.argv[3]](*json.loads(sys.argv[4]))))"
    )
    call = [str(script.parent), str(script), function.__name__, json.dumps(arguments)]
    result = subprocess.run(
        [python, "-c", program, *call],
        env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3", **environment},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        sys.exit(f"{function.__name__}{arguments} failed:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def library(name):
    """Returns `(keras, cluster_weights, strip_clustering)` for a library to measure.

    `name` is "weightbook", "tfmot" or "plain", whose two functions leave the model as it is.
    """
    if name == "tfmot":
        import tensorflow_model_optimization as tfmot
        import tf_keras

        api = tfmot.clustering.keras
        return tf_keras, api.cluster_weights, api.strip_clustering
    import keras

    if name == "plain":
        return keras, lambda model, k, **options: model, lambda model: model
    import weightbook

    return keras, weightbook.cluster_weights, weightbook.strip_clustering


def mlp(keras, width=2048):
    dense = keras.layers.Dense
    return keras.Sequential(
        [keras.Input((784,)), dense(width, "relu"), dense(width, "relu"), dense(10)]
    )


def memory_mb(field="VmHWM"):
    """The peak resident memory of this process, or the current one for "VmRSS". Linux only."""
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / 1e6


def reset_peak_memory():
    """Makes Linux count the peak from now on."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")


def release_free_memory():
    """Hands freed memory back to the system, so that using it again shows as a rise."""
    ctypes.CDLL(None).malloc_trim(0)


def print_machine():
    cpus = pathlib.Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else None
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("tensorflow", "keras"))
    print(f"{found[1] if found else platform.machine()}, {os.cpu_count()} cores,", *versions)


def median_and_range(values, spec=".2f"):
    """Formats repeated measurements as "1.02 (0.96 to 1.09)", so that their noise shows."""
    values = list(values)
    return f"{statistics.median(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
