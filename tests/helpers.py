"""What several tests need."""

import os
import pathlib
import subprocess
import sys
import tempfile
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from tests.conformance import models
from weightbook._model import walking

ROOT = pathlib.Path(__file__).absolute().parent.parent

# Marks a test, or a class of them, that `make test-quick` runs.
quick = pytest.mark.quick


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def sequential(shape, *stack, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *stack])


def train(model, x, steps=5, optimizer=None):
    y = models.targets(model, x)
    models.compiled(model, x, optimizer or keras.optimizers.Adam(0.05))
    return [model.train_on_batch(x, y) for _ in range(steps)]


class TestCase(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)

    def assertSameBits(self, first, second):
        for a, b in zip(first.get_weights(), second.get_weights(), strict=True):
            self.assertEqual((a.dtype, a.shape, a.tobytes()), (b.dtype, b.shape, b.tobytes()))

    def reloaded(self, model):
        path = os.path.join(self.get_temp_dir(), "model.keras")
        model.save(path)
        return keras.saving.load_model(path)


def by_key(model):
    """The model's own variables. In a clustered model they hold the latent values."""
    return {weight.key: weight.variable for weight in walking.weights(model)}


def named(model, suffix):
    """The wrappers' variables of one sort: "centroids" or "indices"."""
    return [v for v in model.weights if v.name.endswith(f"_{suffix}")]


def snapped(values, codebook):
    """Each value's nearest centroid, by brute force."""
    values, axis = np.asarray(values), codebook.axis or ()
    shape = [n if a in axis else 1 for a, n in enumerate(values.shape)]
    table = codebook.centroids.reshape(*shape, -1)
    table = np.broadcast_to(table, values.shape + table.shape[-1:])
    nearest = np.abs(values[..., None].astype("f8") - table).argmin(-1)
    return np.take_along_axis(table, nearest[..., None], -1)[..., 0]


def packing_everything():
    """Makes `save_litert` pack even the weights that are too small for it to pay."""
    return mock.patch("weightbook.export._litert.floats._OVERHEAD_BYTES", 0)


def python(*arguments, **kwargs):
    return run(sys.executable, *arguments, **kwargs)


def run(*arguments, cwd=ROOT, env=None, check=True):
    """Runs a command, from which Python can import the checkout."""
    result = subprocess.run(
        list(map(str, arguments)),
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": python_path(), **(env or {})},
        capture_output=True,
        text=True,
        timeout=900,
    )
    if check and result.returncode:
        raise AssertionError(f"{arguments} failed:\n{result.stdout}\n{result.stderr[-6000:]}")
    return result


def weightbook(*arguments, **kwargs):
    return python("-m", "_weightbook_main", *arguments, **kwargs)


def temp_dir(test):
    directory = tempfile.TemporaryDirectory()
    test.addCleanup(directory.cleanup)
    return pathlib.Path(directory.name).resolve()


def python_path():
    return os.pathsep.join(
        filter(None, [str(ROOT), str(ROOT / "tests/startup"), os.environ.get("PYTHONPATH")])
    )
