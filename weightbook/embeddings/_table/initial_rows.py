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

    def rows(self, keys: tf.Tensor, width: int, dtype: Any) -> tf.Tensor:
        """The initial row of each key."""
        offset = tf.constant(self.offset, dtype)
        if not self.scale:
            return tf.fill([tf.size(keys), width], offset)
        # One full hash for each key, and then a cheaper one for each value of its row.
        key_hashes = hashing.splitmix64(keys, (self.seed + 1) * _SEED_FACTOR)
        hashes = hashing.xor_shift(key_hashes[:, None] * _column_factors(width), 32)
        hashes *= hashing.uint64(_MIX_FACTOR)
        bits = _UNIFORM_BITS if self.kind == "uniform" else _NORMAL_BITS
        draws = tf.bitcast(tf.bitwise.right_shift(hashes, hashing.uint64(64 - bits)), tf.int64)
        if self.kind == "uniform":
            return tf.cast(draws, dtype) * (self.scale / 2**bits) + offset
        # Not with erfinv, because the last bit of its result depends on the place in the batch.
        quantiles = tf.constant(self.offset + self.scale * _quantiles(self.kind), dtype)
        return tf.gather(quantiles, draws)

    def fill_missing(self, rows: tf.Tensor, keys: tf.Tensor, is_missing: tf.Tensor) -> tf.Tensor:
        """`rows`, with the initial row in the place of each key for which `is_missing` is true."""
        positions = tf.where(is_missing)

        def fill() -> tf.Tensor:
            initial = self.rows(tf.gather(keys, positions[:, 0]), rows.shape[1], rows.dtype)
            return tf.tensor_scatter_nd_update(rows, positions, initial)

        return tf.cond(tf.size(positions) > 0, fill, lambda: rows)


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
        return hashing.splitmix64(tf.range(width, dtype=tf.int64)).numpy() | np.uint64(1)


@functools.cache
def _quantiles(kind: str) -> np.ndarray:
    normal, count = statistics.NormalDist(), 2**_NORMAL_BITS
    # Keras's TruncatedNormal ends at two standard deviations.
    tail = normal.cdf(-2) if kind == "truncated" else 0
    levels = tail + (1 - 2 * tail) * (np.arange(count) + 0.5) / count
    return np.array([normal.inv_cdf(level) for level in levels])
