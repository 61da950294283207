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

from weightbook.embeddings import _loops
from weightbook.embeddings._table import hashing

# A uniform value takes as many bits of its hash as a float32 holds exactly.
UNIFORM_BITS = 24
# A normal value is one of 4096 quantiles. They are a constant in every graph, so they must be few.
NORMAL_BITS = 12
# Odd numbers whose bits look random. Saved models rely on the rows that they give.
_SEED_FACTOR, MIX_FACTOR = 0xD1B54A32D192ED03, 0xD6E8FEB86659FD93


# The evaluator stores a checksum of this class's repr, so keep its name and what it shows.
@dataclasses.dataclass(frozen=True)
class Initial:
    """Computes the initial rows of one table, to the same bits in a loop and in a graph.

    Each value is `offset + scale * draw`. `kind` is the distribution of the draw: "uniform",
    "normal", "truncated" or "constant".
    """

    width: int = dataclasses.field(repr=False)
    dtype: str = dataclasses.field(repr=False)
    kind: str
    offset: float
    scale: float = 0.0
    seed: int = 0

    def with_seed(self, seed: int) -> "Initial":
        return dataclasses.replace(self, seed=seed)

    @property
    def salt(self) -> np.int64:
        """What the seed adds to a key before it is hashed."""
        return np.uint64((self.seed + 1) * _SEED_FACTOR % 2**64).view(np.int64)

    @property
    def factors(self) -> np.ndarray:
        return _column_factors(self.width)

    @functools.cached_property
    def arguments(self) -> tuple[np.ndarray, ...]:
        """For the loops: `salt`, `factors`, and the quantiles or an offset and a unit."""
        numbers: Any = [self.offset, self.scale / 2**UNIFORM_BITS]
        if self.scale and self.kind != "uniform":
            # Not with erfinv, because the last bit of its result depends on the place in the batch.
            numbers = self.offset + self.scale * _quantiles(self.kind)
        return np.array([self.salt]), self.factors, np.array(numbers, self.dtype)

    def rows(self, keys: np.ndarray) -> np.ndarray:
        out = np.empty((len(keys), self.width), self.dtype)
        _loops.rows.initial(out, keys, *self.arguments)
        return out

    def in_graph(self, keys: tf.Tensor, salt: Any) -> tf.Tensor:
        """`rows` in stock ops. The salt may be a tensor, so that a graph can serve any seed."""
        numbers = self.arguments[2]
        if not self.scale:
            return tf.fill([tf.size(keys), self.width], numbers[0])
        hashes = hashing.splitmix64(keys, salt)
        if len(numbers) > 2:
            return tf.gather(numbers, _draws(hashes, self.width, NORMAL_BITS))
        draws = _draws(hashes, self.width, UNIFORM_BITS)
        return tf.cast(draws, self.dtype) * numbers[1] + numbers[0]


def _draws(hashes: tf.Tensor, width: int, bits: int) -> tf.Tensor:
    """For each hash, a row of integers of so many bits. These take less mixing than the hash."""
    mixed = hashing.xor_shift(hashes[:, None] * hashing.constant(_column_factors(width)), 32)
    return hashing.top_bits(mixed * hashing.constant(MIX_FACTOR), bits)


def has_seed(initializer: keras.Initializer) -> bool:
    return initializer.get_config().get("seed") is not None


def from_initializer(initializer: keras.Initializer, width: int, dtype: str) -> Initial:
    """Initial rows with the distribution of a Keras initializer."""
    cls: Any = type(initializer)
    config = initializer.get_config() if isinstance(initializer, keras.Initializer) else {}
    seed = config.get("seed") or 0
    if not isinstance(seed, int):
        raise ValueError(f"The initializer's seed must be an integer; got {seed!r}.")
    initial = functools.partial(Initial, width, dtype)
    if cls is initializers.RandomUniform:
        return initial("uniform", config["minval"], config["maxval"] - config["minval"], seed)
    if cls in (initializers.RandomNormal, initializers.TruncatedNormal):
        kind = "normal" if cls is initializers.RandomNormal else "truncated"
        return initial(kind, config["mean"], config["stddev"], seed)
    if cls in (initializers.Zeros, initializers.Ones):
        return initial("constant", float(cls is initializers.Ones))
    if cls is initializers.Constant and isinstance(initializer.value, int | float):
        return initial("constant", float(initializer.value))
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
    normal, count = statistics.NormalDist(), 2**NORMAL_BITS
    # Keras's TruncatedNormal ends at two standard deviations.
    tail = normal.cdf(-2) if kind == "truncated" else 0
    levels = tail + (1 - 2 * tail) * (np.arange(count) + 0.5) / count
    return np.array([normal.inv_cdf(level) for level in levels])
