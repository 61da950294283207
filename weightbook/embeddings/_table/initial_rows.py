"""The row of a key that the table does not hold.

It is computed from a hash of the key, and not drawn at random. So every lookup, worker and
exported model gives the same row for an unseen key, and nothing has to be stored for it.
"""

import dataclasses
import functools
import statistics
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import initializers

from weightbook.embeddings._table import hashing
from weightbook.embeddings._table.tracing import Traceable

# A uniform value takes as many bits of its hash as a float32 holds exactly.
_UNIFORM_BITS = 24
# A normal value is one of 4096 quantiles. They are a constant in every graph, so they must be few.
_NORMAL_BITS = 12
# Odd numbers whose bits look random. Saved models rely on the rows that they give.
_SEED_FACTOR, _MIX_FACTOR = 0xD1B54A32D192ED03, 0xD6E8FEB86659FD93


# The evaluator stores a checksum of this class's repr, so keep its name and its fields.
@dataclasses.dataclass(frozen=True)
class Initial:
    """Each value is `offset + scale * draw`.

    `kind` is the distribution of the draw: "uniform", "normal", "truncated" or "constant".
    """

    kind: str
    offset: float
    scale: float = 0.0
    seed: int = 0


class InitialRows(Traceable):
    """Computes the initial rows of one table."""

    # The seed is kept apart as a NumPy value, so that tables with different seeds share a graph.
    traced_fields = "_initial", "_salt", "_width", "dtype"

    def __init__(self, initial: Initial, width: int, dtype: str) -> None:
        self._initial, self._width, self.dtype = dataclasses.replace(initial, seed=0), width, dtype
        self._salt = np.uint64((initial.seed + 1) * _SEED_FACTOR % 2**64)

    def rows(self, keys: tf.Tensor) -> tf.Tensor:
        """The initial row of each key."""
        kind, offset, scale, _ = dataclasses.astuple(self._initial)
        if not scale:
            return tf.fill([tf.size(keys), self._width], tf.constant(offset, self.dtype))
        hashes = hashing.splitmix64(keys, self._salt)
        if kind == "uniform":
            return uniform(hashes, self._width, self.dtype, scale) + offset
        # Not with erfinv, because the last bit of its result depends on the place in the batch.
        quantiles = tf.constant(offset + scale * _quantiles(kind), self.dtype)
        return tf.gather(quantiles, _draws(hashes, self._width, _NORMAL_BITS))

    def fill_missing(self, rows: tf.Tensor, keys: tf.Tensor, is_missing: tf.Tensor) -> tf.Tensor:
        """`rows`, with the initial row in the place of each key for which `is_missing` is true."""

        def fill() -> tf.Tensor:
            positions = tf.where(is_missing)
            initial = self.rows(tf.gather(keys, tf.reshape(positions, [-1])))
            return tf.tensor_scatter_nd_update(rows, positions, initial)

        return tf.cond(tf.reduce_any(is_missing), fill, lambda: rows)


def uniform(hashes: tf.Tensor, width: int, dtype: Any, limit: float = 1.0) -> tf.Tensor:
    """For each hash, a row of values from 0 up to `limit`."""
    return tf.cast(_draws(hashes, width, _UNIFORM_BITS), dtype) * (limit / 2**_UNIFORM_BITS)


def _draws(hashes: tf.Tensor, width: int, bits: int) -> tf.Tensor:
    """For each hash, a row of integers of so many bits. These take less mixing than the hash."""
    mixed = hashing.xor_shift(hashes[:, None] * hashing.constant(_column_factors(width)), 32)
    return hashing.top_bits(mixed * hashing.constant(_MIX_FACTOR), bits)


def from_initializer(initializer: keras.Initializer) -> Initial:
    """Initial rows with the distribution of a Keras initializer."""
    cls: Any = type(initializer)
    config = initializer.get_config() if isinstance(initializer, keras.Initializer) else {}
    seed = config.get("seed") or 0
    if not isinstance(seed, int):
        raise ValueError(f"The initializer's seed must be an integer; got {seed!r}.")
    if cls is initializers.RandomUniform:
        return Initial("uniform", config["minval"], config["maxval"] - config["minval"], seed)
    if cls in (initializers.RandomNormal, initializers.TruncatedNormal):
        kind = "normal" if cls is initializers.RandomNormal else "truncated"
        return Initial(kind, config["mean"], config["stddev"], seed)
    if cls in (initializers.Zeros, initializers.Ones):
        return Initial("constant", float(cls is initializers.Ones))
    if cls is initializers.Constant and isinstance(initializer.value, int | float):
        return Initial("constant", float(initializer.value))
    raise ValueError(
        f"The initializer {getattr(initializer, '__name__', cls.__name__)} cannot give a row from "
        "its key alone. Use RandomUniform, RandomNormal, TruncatedNormal, Zeros, Ones or a "
        "scalar Constant."
    )


@functools.cache
def _column_factors(width: int) -> np.ndarray:
    """A different odd number for each column. Multiplying by an odd number loses no bits."""
    with tf.init_scope():
        hashes = hashing.splitmix64(tf.range(width, dtype=tf.int64))
    return hashes.numpy().view(np.uint64) | np.uint64(1)


@functools.cache
def _quantiles(kind: str) -> np.ndarray:
    normal, count = statistics.NormalDist(), 2**_NORMAL_BITS
    # Keras's TruncatedNormal ends at two standard deviations.
    tail = normal.cdf(-2) if kind == "truncated" else 0
    levels = tail + (1 - 2 * tail) * (np.arange(count) + 0.5) / count
    return np.array([normal.inv_cdf(level) for level in levels])
