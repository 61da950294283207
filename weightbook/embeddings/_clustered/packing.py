"""Fits a codebook to each column of a table, and packs its rows."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from weightbook import _codebooks, _stacking, kernels
from weightbook.embeddings._table import hashing
from weightbook.embeddings._table.resources import eagerly_on_host

# The centroids are fitted to a sample of about this many rows, so that k-means takes no longer for
# a huge table. Even at 8 bits, that leaves some 500 values for each centroid.
_SAMPLE_SIZE = 2**17

# Reads some "keys" and their "values" from the start on each call, a chunk at a time.
Chunks = Callable[[], Iterable[dict[str, np.ndarray]]]


class Packed(NamedTuple):
    """The weights of a clustered table: sorted keys, the indices of their rows, and centroids."""

    keys: np.ndarray
    packed: np.ndarray
    centroids: np.ndarray

    @classmethod
    def empty(cls, width: int, bits: int, dtype: str) -> "Packed":
        packed = np.zeros((0, _codebooks.packed_size(width, bits)), np.uint8)
        return cls(np.zeros(0, np.int64), packed, np.zeros((width, 2**bits), dtype))

    def rows(self, chosen: slice | np.ndarray) -> np.ndarray:
        packed = self.packed[chosen]
        with eagerly_on_host(), kernels.uncompiled():
            ids, width = np.arange(len(packed)), len(self.centroids)
            return kernels.packed_embedding_gather(packed, self.centroids, ids, width, 1).numpy()


def fit(chunks: Chunks, count: int, like: np.ndarray, name: str) -> np.ndarray:
    """Centroids of the shape and type of `like`, for about `count` rows."""
    sample, one_in = [np.zeros((0, len(like)), like.dtype)], max(-(-count // _SAMPLE_SIZE), 1)
    with eagerly_on_host(), kernels.uncompiled():
        for chunk in chunks():
            check_finite(chunk["values"], name)
            # Chosen by the keys' hashes, so the sample does not depend on the workers or shards.
            is_chosen = hashing.shard_of(chunk["keys"], one_in).numpy() == 0
            sample.append(chunk["values"][is_chosen].astype(like.dtype))
        if not len(rows := np.concatenate(sample)):
            return like
        return _stacking.initial_centroids(rows, (1,), _stacking.Settings.of(like.shape[1]))


def pack(chunks: Chunks, centroids: np.ndarray) -> tuple[Packed, float]:
    """The rows, each value at its nearest centroid, and their squared error relative to them."""
    width, k = centroids.shape
    empty = Packed.empty(width, _codebooks.index_bits(k), centroids.dtype.name)
    keys, packed, error, total = [empty.keys], [empty.packed], 0.0, 0.0
    # The chunks differ in length, and XLA would compile again for each.
    with eagerly_on_host(), kernels.uncompiled():
        for chunk in (each for each in chunks() if len(each["keys"])):
            values = chunk["values"].astype(centroids.dtype, copy=False)
            indices = kernels.nearest_centroid(values, centroids, axis=1).numpy()
            keys.append(chunk["keys"])
            packed.append(kernels.pack_rows(indices, k))
            error += np.square(centroids[np.arange(width), indices] - values).sum()
            total += np.square(values).sum()
    order = np.argsort(all_keys := np.concatenate(keys))
    rows = Packed(all_keys[order], np.concatenate(packed)[order], centroids)
    return rows, error / total if total else 0.0


def check_finite(values: np.ndarray, name: str) -> None:
    if not np.isfinite(values).all():
        raise ValueError(
            f"{name} holds NaN or infinite values, which cannot be clustered. Training has "
            "probably diverged: use an earlier checkpoint."
        )
