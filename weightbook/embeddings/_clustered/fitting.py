"""Fits a codebook to each column of a table, and rounds its rows to those."""

from typing import NamedTuple

import numpy as np

from weightbook import _stacking, kernels
from weightbook._base import flags, packing
from weightbook.embeddings._storage import checks
from weightbook.embeddings._table import hashing
from weightbook.embeddings._table.host import eagerly_on_host
from weightbook.embeddings._table.store import Chunks

# A row's centroids are multiplied by one of these. The code 0 marks a row that has been removed.
UNSCALED = 128
SCALES = (2 ** ((np.arange(256) - UNSCALED) / 8)).astype(np.float32)

# The centroids are fitted to a sample of about this many rows, so that k-means takes no longer for
# a huge table. Even at 8 bits, that leaves some 500 values for each centroid.
_SAMPLE_SIZE = 2**17
# Whether scales pay is tried on this many. They also take time, and so must clearly pay.
_TRIAL_SIZE, _LEAST_GAIN = 2**12, 1.2


class ClusteredRows(NamedTuple):
    """Sorted keys, each one's packed indices followed by the code of its scale, and centroids."""

    keys: np.ndarray
    packed: np.ndarray
    centroids: np.ndarray

    @classmethod
    def empty(cls, centroids: np.ndarray) -> "ClusteredRows":
        return cls.of_weights(np.zeros(0, np.int64), np.zeros((0, 0), np.uint8), centroids)

    @classmethod
    def of_weights(
        cls, keys: np.ndarray, packed: np.ndarray, centroids: np.ndarray
    ) -> "ClusteredRows":
        width, k = centroids.shape
        lacking = packing.packed_size(width, packing.index_bits(k)) + 1 - packed.shape[1]
        packed = np.pad(packed, [(0, 0), (0, lacking)], constant_values=UNSCALED)
        return cls(keys, packed, centroids)

    @property
    def has_scales(self) -> bool:
        return bool((self.packed[:, -1] != UNSCALED).any())

    def weights(self) -> list[np.ndarray]:
        """Those of a layer, which leaves the scales out if they are all 1."""
        return [self.keys, self.packed if self.has_scales else self.packed[:, :-1], self.centroids]

    def take(self, chosen: np.ndarray | slice) -> "ClusteredRows":
        return ClusteredRows(self.keys[chosen], self.packed[chosen], self.centroids)


def cluster(chunks: Chunks, count: int, like: np.ndarray, name: str) -> ClusteredRows:
    """About `count` rows, with new centroids of the shape and type of `like`."""
    sample, one_in = [np.zeros((0, len(like)), like.dtype)], max(-(-count // _SAMPLE_SIZE), 1)
    with eagerly_on_host():
        for chunk in chunks():
            checks.check_finite(chunk["values"], name)
            # Chosen by the keys' hashes, so the sample does not depend on the workers or shards.
            is_chosen = hashing.shard_of(chunk["keys"], one_in).numpy() == 0
            sample.append(chunk["values"][is_chosen].astype(like.dtype))
    if not len(rows := np.concatenate(sample)):
        return round_to(like, chunks, has_scales=False)[0]
    # The rows are sorted by any column, so that their order in the table plays no part.
    trial, k = rows[np.argsort(rows[:, 0])[:: -(-len(rows) // _TRIAL_SIZE)]], like.shape[1]
    errors = (_rounded(trial, _fit(trial, k, each), each)[2] for each in (False, True))
    plain, scaled = (np.sqrt(each).mean() for each in errors)
    # One more bit for each value would halve the rows' errors. A scale takes 8 bits for a row.
    has_scales = bool(_LEAST_GAIN * 2 ** (8 / len(like)) * scaled < plain)
    return round_to(_fit(rows, k, has_scales), chunks, has_scales)[0]


def round_to(
    centroids: np.ndarray, chunks: Chunks, has_scales: bool
) -> tuple[ClusteredRows, float]:
    """The rows, each value at its nearest centroid, and their squared error relative to them."""
    empty, k = ClusteredRows.empty(centroids), centroids.shape[1]
    keys, packed, error, total = [empty.keys], [empty.packed], 0.0, 0.0
    for chunk in (each for each in chunks() if len(each["keys"])):
        values = chunk["values"].astype(centroids.dtype, copy=False)
        indices, codes, errors = _rounded(values, centroids, has_scales)
        keys.append(chunk["keys"])
        packed.append(np.column_stack([kernels.pack_rows(indices, k), codes]))
        error, total = error + errors.sum(), total + np.square(values).sum()
    rows = ClusteredRows(np.concatenate(keys), np.concatenate(packed), centroids)
    return rows.take(np.argsort(rows.keys)), error / total if total else 0.0


def _fit(rows: np.ndarray, k: int, has_scales: bool) -> np.ndarray:
    if has_scales and rows.any():
        peaks = _peaks(rows, np.sqrt(np.mean(np.square(rows), 0)))
        rows = rows[peaks > 0] * (np.median(peaks[peaks > 0]) / peaks[peaks > 0])[:, None]
    with eagerly_on_host(), flags.uncompiled():
        return _stacking.initial_centroids(rows, (1,), _stacking.Settings.of(k))


def _peaks(rows: np.ndarray, reaches: np.ndarray) -> np.ndarray:
    """Each row's largest absolute value, with each column in units of its own reach."""
    return (np.abs(rows) / np.where(reaches > 0, reaches, np.inf)).max(1)


def _rounded(rows: np.ndarray, centroids: np.ndarray, has_scales: bool) -> list[np.ndarray]:
    """Each row's indices, the code of its scale, and its squared error."""
    order = np.argsort(centroids, 1).astype(np.uint8)
    ordered = np.take_along_axis(centroids, order, 1).astype(np.float64)
    bounds = (ordered[:, 1:] + ordered[:, :-1]) / 2

    def at(codes: np.ndarray) -> list[np.ndarray]:
        # For the few rows of a delta, `kernels.nearest_centroid` would take ten times as long.
        scales = SCALES[codes, None]
        places = map(np.searchsorted, bounds, (rows / scales).T)
        indices = np.stack(list(map(np.take, order, places)), 1)
        errors = centroids[np.arange(len(centroids)), indices] * scales - rows
        return [indices, codes, np.einsum("ij,ij->i", errors, errors)]

    best = at(np.full(len(rows), UNSCALED, np.uint8))
    if has_scales:
        peaks = np.maximum(_peaks(rows, np.abs(centroids).max(1)), SCALES[0])
        codes = np.clip(np.ceil(8 * np.log2(peaks)) + UNSCALED, 1, 255).astype(np.uint8)
        scaled = at(codes)
        is_better = scaled[2] < best[2]
        for old, new in zip(best, scaled, strict=True):
            old[is_better] = new[is_better]
    return best
