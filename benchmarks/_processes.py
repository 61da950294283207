"""Calls a benchmark's functions in other processes. Arguments and results go through JSON.

Each measurement runs in a process of its own, for two reasons. Peak memory is counted for a whole
process, and importing tfmot switches `tf.keras` to Keras 2 for the rest of the process.
"""

import importlib
import json
import os
import pathlib
import subprocess
import sys
import tempfile

WEIGHTBOOK = sys.executable, "-m", "_weightbook_main"


def in_process(function, *arguments, python=sys.executable, **environment):
    """Calls the function in a new process, and returns its result."""
    return launched([python], function, *arguments, **environment)


def in_tfra(python, function, *arguments):
    """`in_process` for the Python of TFRA's environment."""
    return in_process(function, *arguments, python=python, TF_USE_LEGACY_KERAS="1")


def on_workers(count, function, *arguments):
    """Calls the function on each worker. One must return the result, and the others None."""
    return launched([*WEIGHTBOOK, "launch", f"-n{count}"], function, *arguments)


def launched(launcher, function, *arguments, **environment):
    """Calls the function through any command that runs a Python file."""
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "result.json")
        process = subprocess.run(
            [*launcher, os.path.abspath(__file__), describe(function, arguments), path],
            env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3", **environment},
            capture_output=True,
            text=True,
        )
        if process.returncode:
            sys.exit(f"{function.__name__}{arguments} failed:\n{process.stderr[-3000:]}")
        return json.loads(path.read_text()) if path.exists() else None


def once(path, function, *arguments, **options):
    """Calls the function and keeps its result in the file, unless that has one already."""
    if not path.exists():
        path.write_text(json.dumps(function(*arguments, **options)))
    return json.loads(path.read_text())


def describe(function, arguments):
    """One line of text for `call`. It names the file, as a running script's module is __main__."""
    module = pathlib.Path(function.__code__.co_filename).stem
    return json.dumps([module, function.__name__, arguments])


def call(description):
    module, name, arguments = json.loads(description)
    return getattr(importlib.import_module(module), name)(*arguments)


if __name__ == "__main__":
    sys.modules["jax"] = None  # TensorFlow would import JAX, which uses memory.
    if (result := call(sys.argv[1])) is not None:
        pathlib.Path(sys.argv[2]).write_text(json.dumps(result))
