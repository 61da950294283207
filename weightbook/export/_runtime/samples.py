"""The inputs that a file is checked on: some of the user's, or else made-up ones."""

import itertools
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model
from weightbook._isolated import Arrays
from weightbook.export import _lookups
from weightbook.export._endpoints import Endpoint
from weightbook.export._runtime.exported_model import ExportedModel

# The batches of a check. They start small, since a check stops early if the outputs are large.
_BATCH_SIZES = 1, 3, 12, 16
# Tried in turn for the axes that the signature leaves open. Some networks need a large image.
_OPEN_SIZES = 32, 8, 224, 1
# Made-up floats are drawn from so many different ones.
_POOL_SIZE = 4096


def from_data(endpoint: Endpoint, examples: list[Arrays]) -> list[Arrays]:
    """Joins some of `_data.signature_batches`, taken evenly from all, into larger batches."""
    places = np.unique(np.linspace(0, len(examples) - 1, sum(_BATCH_SIZES)).astype(int))
    chosen = [examples[i] for i in places]
    shapes = {tuple(x.shape for x in example.values()) for example in chosen}
    if _fixed_batch_size(endpoint) or len(shapes) > 1:
        return chosen
    ends = np.cumsum(_BATCH_SIZES)
    groups = (chosen[end - size : end] for end, size in zip(ends, _BATCH_SIZES, strict=True))
    return [
        {name: np.concatenate([each[name] for each in group]) for name in group[0]}
        for group in groups
        if group
    ]


def made_up(exported: ExportedModel, endpoint: Endpoint) -> list[Arrays]:
    """Random inputs on which the model runs. It is empty if we find none."""
    rng, fixed = np.random.default_rng(0), _fixed_batch_size(endpoint)
    has_open_axes = any(None in spec.shape[1:] for spec in endpoint.specs.values())

    def draw(pools: Arrays, open_size: int, count: int) -> Arrays:
        batch = {}
        for name, spec in endpoint.specs.items():
            shape = [n or (open_size if axis else count) for axis, n in enumerate(spec.shape)]
            batch[name] = np.asarray(rng.choice(pools[name], shape), spec.dtype.as_numpy_dtype)
            batch[name].flat[-1] = pools[name][-1]  # So that a pool that is too wide always fails.
        return batch

    def works(pools: Arrays, open_size: int) -> bool:
        try:
            outputs = endpoint.outputs(draw(pools, open_size, 1))
        except (ValueError, TypeError, IndexError, tf.errors.OpError):
            return False
        return not any(y.dtype.kind == "f" and np.isnan(y).any() for y in outputs.values())

    # The safest pools show which shapes the model takes. Each input then gets the widest it can.
    options = {n: list(_pools(exported.model, spec, rng)) for n, spec in endpoint.specs.items()}
    pools = {name: each[-1] for name, each in options.items()}
    sizes = _OPEN_SIZES if has_open_axes else _OPEN_SIZES[:1]
    with exported.running():
        if not (open_size := next((size for size in sizes if works(pools, size)), None)):
            return []
        for name, each in options.items():
            wider = (pool for pool in each[:-1] if works(pools | {name: pool}, open_size))
            pools[name] = next(wider, pools[name])
    return [draw(pools, open_size, count) for count in ([fixed] * 4 if fixed else _BATCH_SIZES)]


def _pools(
    model: keras.Layer, spec: tf.TensorSpec, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Sets of values to draw one input from: the most telling first, and the safest last."""
    tables = _lookups.static_tables(model)
    is_text = spec.dtype == tf.string
    keys = [np.sort(t.export()[0]) for t in tables if (t.key_dtype == tf.string) == is_text]
    if is_text:
        yield np.array([*itertools.chain(*keys), b"unknown"], object)
    elif spec.dtype == tf.bool or "mask" in spec.name:
        yield np.ones(1)
    elif spec.dtype.is_integer:
        if keys:
            yield np.concatenate([*keys, np.arange(-2, 3)])
        counts = {w.shape[0] for w in _model.weights(model) if w.is_looked_up}
        for count in sorted(counts | {2, min(256, spec.dtype.max)}, reverse=True):
            yield np.arange(count)
    else:
        # Keras's inputs are floats by default, even if they hold the ids of an Embedding.
        yield rng.normal(size=_POOL_SIZE)
        yield rng.uniform(0.1, 1.9, _POOL_SIZE)


def _fixed_batch_size(endpoint: Endpoint) -> int | None:
    return next((spec.shape[0] for spec in endpoint.specs.values() if spec.shape.rank), 1)
