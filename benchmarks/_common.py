"""What the benchmarks share: their `--tiny` flag, memory readings and Markdown tables."""

import argparse
import contextlib
import ctypes
import importlib.metadata
import os
import pathlib
import platform
import re
import sys
import tempfile
import threading

# The flag is kept in the environment, which every process of a benchmark inherits.
_TINY = "WEIGHTBOOK_TINY_BENCHMARK"


def parser(description):
    """A parser with `--tiny`. It reads that flag at once, so that defaults can depend on it."""
    os.environ[_TINY] = "1" if "--tiny" in sys.argv[1:] else ""
    made = argparse.ArgumentParser(description=description, allow_abbrev=False)
    made.add_argument(
        "--tiny",
        action="store_true",
        help="only check that it runs, with tiny models and data, and no folder or download",
    )
    return made


def is_tiny():
    return bool(os.environ.get(_TINY))


def size(full, *, tiny):
    return tiny if is_tiny() else full


def add_folder(parser, name, help):
    """Adds a positional argument, which `--tiny` neither needs nor uses."""
    parser.add_argument(name, nargs=size(None, tiny="?"), help=help)


@contextlib.contextmanager
def work_folder(path):
    """A tiny run gets a temporary one, so that a full run never resumes from its results."""
    if is_tiny():
        with tempfile.TemporaryDirectory() as folder:
            yield pathlib.Path(folder)
    else:
        os.makedirs(path, exist_ok=True)
        yield pathlib.Path(path)


@contextlib.contextmanager
def packed_file(model):
    """Gives the path of a temporary packed file."""
    import weightbook as wb

    with tempfile.TemporaryDirectory() as folder:
        wb.export.save_packed(model, path := pathlib.Path(folder, "model.safetensors"))
        yield path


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


def memory_mb(field="VmHWM"):
    """The peak resident memory of this process, or the current one for "VmRSS". Linux only."""
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / 1e6


@contextlib.contextmanager
def family_memory():
    """Gives a function for the peak, in MB, of this process and its children together. Linux only.

    It looks five times a second. Libraries that they share count in each.
    """
    done, sums = threading.Event(), [0.0]

    def resident(process, parent=None):
        try:
            lists = " ".join(path.read_text() for path in process.glob("task/*/children"))
            own = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        except OSError:  # It has just ended.
            return 0
        if own == parent:  # It has not yet started its program, and the memory is its parent's.
            return 0
        return own + sum(resident(process.parent / child, own) for child in lists.split())

    def watch():
        while not done.wait(0.2):
            sums.append(resident(pathlib.Path("/proc/self")) / 1e6)

    threading.Thread(target=watch).start()
    try:
        yield lambda: max(memory_mb(), *sums)
    finally:
        done.set()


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


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
