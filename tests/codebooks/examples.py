"""Seeded random codebooks of every kind, and a slow decoder that shares no code with ours."""

import math

import numpy as np

from weightbook._codebooks import Codebook, Grouping

KINDS = "tensor", "channel", "groups", "groups_and_columns"


def random_codebook(kind, seed, dtypes=("float16", "bfloat16", "float32", "float64"), shape=None):
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    shape = shape or tuple(rng.integers(1, 7, rng.integers(1, 5)).tolist())
    first = int(rng.integers(len(shape)))
    axis = tuple(range(first, int(rng.integers(first, len(shape))) + 1))
    channels = math.prod(shape[a] for a in axis)
    if kind in ("tensor", "channel"):
        k = int(rng.choice([2, 3, 5, 16, 100, 256, 257, 700]))
        centroids = rng.normal(size=(k,) if kind == "tensor" else (channels, k))
        indices = rng.integers(k, size=shape).astype("uint8" if k <= 256 else "uint16")
        axis = None if kind == "tensor" else axis
        return Codebook(centroids.astype(rng.choice(dtypes)), indices, axis)

    bits = tuple(rng.integers(1, 9, rng.integers(1, 6)).tolist())
    rows = [np.pad(rng.normal(size=2**b), (0, 2 ** max(bits) - 2**b), "edge") for b in bits]
    groups = rng.integers(len(bits), size=channels).astype("uint8")
    lengths = 2 ** np.take(bits, groups).reshape(
        [n if a in axis else 1 for a, n in enumerate(shape)]
    )
    indices = rng.integers(lengths, size=shape).astype("uint8")
    columns = rng.normal(size=(2, indices.size // channels)).astype("float32")
    scales = rng.uniform(0, 3, channels).astype("float16")
    grouping = Grouping(groups, bits, scales, columns if kind == "groups_and_columns" else None)
    return Codebook(np.float32(rows), indices, axis, grouping)


def reference_values(book):
    """One value at a time, as the docstrings of Codebook and Grouping describe them."""
    shape, grouping = book.indices.shape, book.grouping
    values = np.empty(shape, book.centroids.dtype)
    for place in np.ndindex(shape):
        channel = column = 0
        for a, (i, n) in enumerate(zip(place, shape, strict=True)):
            if a in (book.axis or ()):
                channel = channel * n + i
            else:
                column = column * n + i
        index = book.indices[place]
        if book.axis is None:
            value = book.centroids[index]
        elif grouping is None:
            value = book.centroids[channel, index]
        else:
            value = book.centroids[grouping.groups[channel], index] * grouping.scales[channel]
            if grouping.columns is not None:
                value = value * grouping.columns[0, column] + grouping.columns[1, column]
        values[place] = value
    return values


def reference_size(book):
    """The bytes of the weight's tensors in a packed file, as docs/packed-format.md gives them."""
    if (grouping := book.grouping) is None:
        bits = math.ceil(math.log2(book.centroids.shape[-1]))
        return book.centroids.nbytes + math.ceil(book.indices.size * bits / 8)
    channels, widths = len(grouping.groups), [grouping.bits[g] for g in grouping.groups]
    length = book.indices.size // channels
    indices = sum(math.ceil(widths.count(bits) * length * bits / 8) for bits in set(widths))
    groups = math.ceil(channels * max(1, math.ceil(math.log2(len(grouping.bits)))) / 8)
    columns = 0 if grouping.columns is None else 2 * 4 * length
    return 4 * sum(2**bits for bits in grouping.bits) + indices + groups + 2 * channels + columns
