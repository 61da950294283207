"""Small models and data with the structure that calibration makes use of."""

import functools

import keras
import numpy as np
from keras import layers

import weightbook as wb
from tests import helpers


def correlated(count, seed=0):
    """Inputs that vary mostly in a few directions, as real ones do."""
    few = helpers.normal(count, 6, seed=seed) @ helpers.normal(6, 48, seed=99) / 2
    return few + 0.1 * helpers.normal(count, 48, seed=seed + 50)


def mlp(activation=None):
    keras.utils.set_random_seed(0)
    stack = layers.Dense(96, "relu", name="hidden"), layers.Dense(10, activation, name="out")
    return keras.Sequential([keras.Input((48,), name="x"), *stack], name="mlp")


def error(model, other, x):
    expected = np.asarray(model(x))
    return np.linalg.norm(np.asarray(other(x)) - expected) / np.linalg.norm(expected)


def lookup_model():
    """It has a table for mixed groups and column factors, and a kernel for groups."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((3,), dtype="int32", name="ids"),
            layers.Embedding(40, 8, name="embed"),
            layers.EinsumDense("abc,cde->abde", (3, 2, 6), name="heads"),
            layers.Conv2D(7, 2, use_bias=False, name="conv"),
            layers.BatchNormalization(gamma_initializer="random_normal", name="norm"),
            layers.Flatten(name="flatten"),
            layers.Dense(5, name="out"),
        ],
        name="lookups",
    )
    return model


IDS = (np.random.default_rng(0).zipf(1.5, (64, 3)) % 40).astype("int32")
PLAN = {
    "embed/embeddings": {"bits": 2.5, "granularity": "mixed"},
    "heads/kernel": {"bits": 3.25, "granularity": "mixed"},
    "conv/kernel": {"bits": 3, "granularity": "group"},
    "out/kernel": {"bits": 2, "granularity": "channel"},
}
GRID_PLAN = wb.compression.Plan(
    {
        "embed/embeddings": {"bits": 4, "granularity": "channel"},
        "heads/kernel": {"bits": 2, "granularity": "channel"},
        "conv/kernel": {"bits": 8, "granularity": "channel"},
        "out/kernel": {"bits": 4, "granularity": "channel"},
    },
    runtime="litert",
)


@functools.cache
def _grouped():
    return wb.compress(lookup_model(), plan=PLAN, calibration_data=IDS, tuning_steps=5)


def grouped(test):
    """A copy of `lookup_model()`, compressed by `PLAN`."""
    return test.reloaded(_grouped())
