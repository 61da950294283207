"""Finds the codebook of an array that has few distinct values, such as a stripped kernel.

Nothing is rounded: the codebook gives the array back bit for bit.
"""

from collections.abc import Iterable

import numpy as np

from weightbook._base.packing import MAX_CLUSTERS, index_bits, index_type
from weightbook._codebooks import blockwise
from weightbook._codebooks.codebook import Codebook, Content, decode_blocks
from weightbook._codebooks.spec import FLOAT_TYPES, layout

# A codebook must save a third of the bytes. Any large float16 array repeats its values, since there
# are so few of them, and that alone should not count as being clustered.
_MAX_RELATIVE_SIZE = 2 / 3
# Fewer zeros than this may be there by chance, as in the padding row of an embedding.
_MIN_SPARSITY = 0.05
# A vector needs more: a bias starts as zeros, and stays zero for each unit that is never active.
_MIN_VECTOR_SPARSITY = 0.3
# Each centroid of a clustered weight has this many members at the least, on average.
_MIN_MEMBERS = 4 / 3


def is_pruned(content: Content) -> bool:
    """Whether many values are zero, in a weight that is not just constant or an identity."""
    return sparsity(content) > 0


def sparsity(content: Content) -> float:
    """The share of zeros in a pruned weight, and 0 for any other."""
    if isinstance(content, Codebook):
        if content.centroids.all():
            return 0
        size, blocks = content.indices.size, (values for _, values in decode_blocks(content))
    elif content.dtype.name in FLOAT_TYPES and content.size:
        size, flat = content.size, content.reshape(-1)
        blocks = (flat[part] for part in blockwise.slices(size))
    else:
        return 0
    zeros, others = 0, set[float]()
    for values in blocks:
        rest = values[values != 0]
        zeros += values.size - rest.size
        others |= {rest.min(), rest.max()} if rest.size and len(others) < 2 else set()
    is_vector = not isinstance(content, Codebook) and content.ndim < 2
    least = _MIN_VECTOR_SPARSITY if is_vector else _MIN_SPARSITY
    return zeros / size if zeros >= least * size and len(others) > 1 else 0


def shares_values(codebook: Codebook) -> bool:
    """Whether the values other than zero repeat. A pruned weight has few of them in any case."""
    others = np.count_nonzero(codebook.centroids, -1).max() * codebook.spec.channels
    return bool(np.count_nonzero(codebook.dense()) >= _MIN_MEMBERS * others)


def find_codebook(values: np.ndarray, axes: Iterable[tuple[int, ...]]) -> Codebook | None:
    """The smallest codebook for the whole array or along one of `axes`, if one is worth having."""
    # `size` is the most that the next codebook may take.
    best, size = None, values.nbytes * _MAX_RELATIVE_SIZE
    for axis in dict.fromkeys([None, *axes]):
        channels = layout(values.shape, axis)[1]
        k = _most_clusters(values, channels, size)
        if k >= 2 and (found := exact_codebook(values, axis, k)) is not None:
            best, size = found, found.nbytes - 1
    return best


def exact_codebook(values: np.ndarray, axis: tuple[int, ...] | None, k: int) -> Codebook | None:
    """A codebook of from 2 to k centroids that gives `values`, if there is one."""
    # As integers, so that 0.0 and -0.0 stay apart and a NaN equals itself.
    patterns = values.view(f"u{values.itemsize}")
    found = _one_table(patterns.ravel(), k) if axis is None else _channel_tables(patterns, axis, k)
    if found is None:
        return None
    table, indices = found
    indices = indices.astype(index_type(table.shape[-1]), copy=False).reshape(values.shape)
    return Codebook(padded(table.view(values.dtype), 2), indices, axis)


def padded(centroids: np.ndarray, k: int) -> np.ndarray:
    """At least k centroids, by repeating the last."""
    length = centroids.shape[-1]
    return np.take(centroids, np.minimum(np.arange(max(k, length)), length - 1), -1)


def _most_clusters(values: np.ndarray, channels: int, size: float) -> int:
    """The largest k whose codebook takes at most `size` bytes."""
    fitting = (
        min(2**bits, int((size - values.size * bits / 8) / (channels * values.itemsize)))
        for bits in range(1, index_bits(MAX_CLUSTERS) + 1)
    )
    return max(fitting)


def _one_table(patterns: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The distinct values and each value's index, or None as soon as there are more than k."""
    table = patterns[:0]
    for part in blockwise.slices(patterns.size):
        ordered = np.sort(np.concatenate([table, patterns[part]]))
        table = ordered[np.append(True, ordered[1:] != ordered[:-1])]
        if table.size > k:
            return None
    indices = np.empty(patterns.size, index_type(table.size))
    for part in blockwise.slices(patterns.size):
        indices[part] = np.searchsorted(table, patterns[part])
    return table, indices


def _channel_tables(
    patterns: np.ndarray, axis: tuple[int, ...], k: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """The same for each channel. Shorter tables are padded to the length of the longest."""
    outer, channels, inner = shape = layout(patterns.shape, axis)
    patterns, tables = patterns.reshape(shape), []
    indices = np.empty(shape, np.uint8)
    for part in blockwise.slices(channels, outer * inner):
        rows = patterns[:, part].transpose(1, 0, 2).reshape(-1, outer * inner)
        order = np.argsort(rows, axis=1)
        ordered = np.take_along_axis(rows, order, 1)
        # A sorted value's index is the number of changes of value before it.
        ranks = np.cumsum(np.diff(ordered, prepend=ordered[:, :1]) != 0, axis=1)
        if (count := ranks.max() + 1) > k:
            return None
        if count > 256:
            indices = indices.astype(np.uint16, copy=False)
        tables.append(np.repeat(ordered[:, -1:], count, 1))
        np.put_along_axis(tables[-1], ranks, ordered, 1)
        block = np.empty(rows.shape, indices.dtype)
        np.put_along_axis(block, order, ranks, 1)
        indices[:, part] = block.reshape(-1, outer, inner).transpose(1, 0, 2)
    longest = max(table.shape[1] for table in tables)
    return np.concatenate([padded(table, longest) for table in tables]), indices
