"""Draws a few thousand inputs from all of a user's data, which may be sorted by class."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# A stream of unknown length may never end, so only this many times the sample is read from it.
_MOST_READ = 16


def rows(batch: Any, length: int, count: int) -> Any:
    """`count` of a batch's `length` inputs, in their order: one from each of so many equal runs."""
    if length <= count:
        return batch
    kept = _positions(length, count)

    def gather(x: Any) -> Any:
        if not isinstance(x, tf.SparseTensor):
            return tf.gather(x, kept) if tf.is_tensor(x) else x[kept]
        x = tf.sparse.retain(x, np.isin(x.indices[:, 0], kept))
        places = np.column_stack([np.searchsorted(kept, x.indices[:, 0]), x.indices[:, 1:]])
        return tf.SparseTensor(places, x.values, [count, *x.shape[1:]])

    return keras.tree.map_structure(gather, batch)


def batches(data: Any, items: Iterator[Any], length_of: Callable[[Any], int], count: int) -> Any:
    """Enough of a stream's `items` for `count` inputs, in their order."""
    first = list(itertools.islice(items, 1))
    total = int(data.cardinality()) if isinstance(data, tf.data.Dataset) else -2
    if isinstance(data, keras.utils.PyDataset):
        total = -1 if data.num_batches is None else data.num_batches
    if not first or total == tf.data.INFINITE_CARDINALITY:
        return itertools.chain(first, items)
    wanted = math.ceil(count / max(length_of(first[0]), 1))
    if isinstance(data, keras.utils.PyDataset):
        return (data[int(i)] for i in _positions(total, min(total, wanted)))
    read = itertools.islice(itertools.chain(first, items), max(total, _MOST_READ * wanted))
    rng, kept = np.random.default_rng(0), list(enumerate(itertools.islice(read, wanted)))
    for i, item in enumerate(read, wanted):  # Reservoir sampling.
        if (place := rng.integers(i + 1)) < wanted:
            kept[place] = i, item
    return (item for _, item in sorted(kept, key=lambda pair: pair[0]))


def _positions(length: int, count: int) -> np.ndarray:
    edges = np.arange(count + 1) * length // count
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])
