"""The row of a key that the table does not hold: a function of the key and the initializer."""

import dataclasses
import functools
import statistics
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import initializers

from weightbook.embeddings._table import hashing as _keys

_UNIFORM_BITS, _NORMAL_BITS = 24, 12


@dataclasses.dataclass(frozen=True)
class Initial:
    """Each value is `offset + scale * draw`, where the draw is of this `kind`."""

    kind: str
    offset: float
    scale: float = 0.0
    seed: int = 0

    def rows(self, keys: tf.Tensor, width: int, dtype: Any) -> tf.Tensor:
        offset = tf.constant(self.offset, dtype)
        if not self.scale:
            return tf.fill([tf.size(keys), width], offset)
        state = _keys.mixed(keys, (self.seed + 1) * 0xD1B54A32D192ED03)
        hashes = _keys.folded(state[:, None] * _multipliers(width), 32)
        hashes *= _keys.word(0xD6E8FEB86659FD93)
        bits = _UNIFORM_BITS if self.kind == "uniform" else _NORMAL_BITS
        draws = tf.bitcast(tf.bitwise.right_shift(hashes, _keys.word(64 - bits)), tf.int64)
        if self.kind == "uniform":
            return tf.cast(draws, dtype) * (self.scale / 2**bits) + offset
        # From a table, because the last bit of erfinv depends on a value's place in the batch.
        return tf.gather(
            tf.constant(self.offset + self.scale * _quantiles(self.kind), dtype), draws
        )

    def filled(self, rows: tf.Tensor, keys: tf.Tensor, missing: tf.Tensor) -> tf.Tensor:
        """`rows`, with the initial rows of the keys where `missing` is true."""
        places = tf.where(missing)

        def fill() -> tf.Tensor:
            fresh = self.rows(tf.gather(keys, places[:, 0]), rows.shape[1], rows.dtype)
            return tf.tensor_scatter_nd_update(rows, places, fresh)

        return tf.cond(tf.size(places) > 0, fill, lambda: rows)


def of(initializer: keras.Initializer) -> Initial:
    kind: Any = type(initializer)
    config = initializer.get_config() if isinstance(initializer, keras.Initializer) else {}
    seed = config.get("seed") or 0
    if not isinstance(seed, int):
        raise ValueError(f"The initializer's seed must be an integer; got {seed!r}.")
    if kind is initializers.RandomUniform:
        return Initial("uniform", config["minval"], config["maxval"] - config["minval"], seed)
    if kind in (initializers.RandomNormal, initializers.TruncatedNormal):
        name = "normal" if kind is initializers.RandomNormal else "truncated"
        return Initial(name, config["mean"], config["stddev"], seed)
    if kind in (initializers.Zeros, initializers.Ones):
        return Initial("constant", float(kind is initializers.Ones))
    if kind is initializers.Constant and isinstance(initializer.value, int | float):
        return Initial("constant", float(initializer.value))
    raise ValueError(
        f"The initializer {getattr(initializer, '__name__', kind.__name__)} cannot give a row from "
        "its key alone. Use RandomUniform, RandomNormal, TruncatedNormal, Zeros, Ones or a "
        "scalar Constant."
    )


@functools.cache
def _multipliers(width: int) -> np.ndarray:
    with tf.init_scope():
        return _keys.mixed(tf.range(width, dtype=tf.int64)).numpy() | np.uint64(1)


@functools.cache
def _quantiles(kind: str) -> np.ndarray:
    normal, count = statistics.NormalDist(), 2**_NORMAL_BITS
    tail = normal.cdf(-2) if kind == "truncated" else 0
    levels = tail + (1 - 2 * tail) * (np.arange(count) + 0.5) / count
    return np.array([normal.inv_cdf(level) for level in levels])
