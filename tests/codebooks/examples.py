"""Seeded random codebooks of every kind, and a slow decoder that shares no code with ours."""

import math

import numpy as np

from weightbook._codebooks import Codebook, Grid, Grouping

KINDS = "tensor", "channel", "groups", "groups_and_columns", "grid", "grid_in_blocks"


def random_codebook(kind, seed, dtypes=("float16", "bfloat16", "float32", "float64"), shape=None):
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    shape = shape or tuple(rng.integers(1, 7, rng.integers(1, 5)).tolist())
    if kind.startswith("grid"):
        return _random_grid(rng, shape, kind == "grid_in_blocks")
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


def _random_grid(rng, shape, in_blocks):
    shape = list(shape if len(shape) > 1 else (*shape, 3))
    axis, bits = int(rng.integers(len(shape))), int(rng.choice([2, 4, 8]))
    scales_shape, block = [n if a == axis else 1 for a, n in enumerate(shape)], 0
    if in_blocks:
        along, block = max(set(range(len(shape))) - {axis}), int(rng.choice([2, 5]))
        block = 32 if shape[along] > 100 else block
        shape[along] += -shape[along] % block
        scales_shape = [n // block if a == along else n for a, n in enumerate(shape)]
    scales = rng.uniform(0.1, 3, scales_shape).astype("float16" if in_blocks else "float32")
    columns = rng.normal(size=(2, math.prod(shape) // shape[axis])).astype("float32")
    grid = Grid(scales, block, columns if rng.integers(2) else None)
    integers = np.arange(2**bits, dtype="float32") - 2 ** (bits - 1)
    if bits == 4 and not in_blocks and rng.integers(2):
        integers = integers[1:]
    return Codebook(
        integers, rng.integers(len(integers), size=shape).astype("uint8"), (axis,), grid=grid
    )


def reference_values(book):
    """One value at a time, as the docstrings of Codebook, Grouping and Grid describe them."""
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
        if (grid := book.grid) is not None:
            sizes = zip(place, shape, grid.scales.shape, strict=True)
            value = book.centroids[index] * grid.scales[tuple(i * m // n for i, n, m in sizes)]
            if grid.columns is not None:
                value = value * grid.columns[0, column] + grid.columns[1, column]
        elif book.axis is None:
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
    if (grid := book.grid) is not None:
        columns = 0 if grid.columns is None else grid.columns.nbytes
        return math.ceil(book.indices.size * book.bits / 8) + grid.scales.nbytes + columns
    if (grouping := book.grouping) is None:
        bits = math.ceil(math.log2(book.centroids.shape[-1]))
        return book.centroids.nbytes + math.ceil(book.indices.size * bits / 8)
    channels, widths = len(grouping.groups), [grouping.bits[g] for g in grouping.groups]
    length = book.indices.size // channels
    indices = sum(math.ceil(widths.count(bits) * length * bits / 8) for bits in set(widths))
    groups = math.ceil(channels * max(1, math.ceil(math.log2(len(grouping.bits)))) / 8)
    columns = 0 if grouping.columns is None else 2 * 4 * length
    return 4 * sum(2**bits for bits in grouping.bits) + indices + groups + 2 * channels + columns
