"""Entropy-codes a matrix of small integers, so that the common ones take less than a bit.

Some channels hold larger integers than others, and so do some columns. Each gets a class for its
size, and a value is coded with the table of frequencies for the sum of its two classes. The coder
is the ANS of the constriction package. docs/packed-format.md defines the stream.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightbook._base.damage import require
from weightbook._codebooks import blockwise

MAGNITUDES = 128  # The integers are from -127 to 127.
MAX_CLASS = 31

_TOTAL_FREQUENCY = 2**24  # constriction's precision.
# A class takes a few bits to store, which pays only if it describes enough values. With this many
# the classes are half an octave apart, with this many an octave, and with fewer there is just one.
_VALUES_FOR_FINE_CLASSES, _VALUES_FOR_CLASSES = 256, 32
# Integers that are nearly all zero take so few bits that one class does for them all.
_LEAST_MEAN = 2**-8


@dataclasses.dataclass(frozen=True)
class Tables:
    """All that the decoder needs, besides the stream. Each array is uint8.

    Attributes:
        channel_classes: For each channel.
        column_classes: For each column.
        levels: `[sums of classes, MAGNITUDES]`: how common each magnitude is, in quarters of an
            octave. It is 0 for one that does not occur.
    """

    channel_classes: np.ndarray
    column_classes: np.ndarray
    levels: np.ndarray

    @classmethod
    def of(cls, integers: np.ndarray, with_classes: bool) -> "Tables":
        """Takes int8 `[channels, columns]`."""
        sizes = np.abs(integers)
        by_channel, by_column = (_classes(sizes, axis) * np.uint8(with_classes) for axis in (1, 0))
        counts = np.zeros((table_count(by_channel, by_column), MAGNITUDES))
        for table, piece in _pieces(_sorted(sizes, by_channel, by_column), by_channel, by_column):
            counts[table] += np.bincount(piece.ravel(), minlength=MAGNITUDES)
        counts[:, 0] *= 2  # Any other magnitude shares its count between two signs.
        levels = np.rint(4 * np.log2(np.maximum(2 * counts, 1))).clip(0, 127)
        return cls(by_channel, by_column, levels.astype(np.uint8))


def table_count(channel_classes: np.ndarray, column_classes: np.ndarray) -> int:
    return int(channel_classes.max()) + int(column_classes.max()) + 1


def encode(integers: np.ndarray, tables: Tables) -> np.ndarray:
    """The stream, as uint32 words."""
    import constriction

    coder, models = constriction.stream.stack.AnsCoder(), list(map(_model, tables.levels))
    classes = tables.channel_classes, tables.column_classes
    # ANS is a stack, so what is to be read first is written last.
    for table, piece in reversed(list(_pieces(_sorted(integers, *classes), *classes))):
        model, largest = models[table]
        if largest:
            coder.encode_reverse(piece.astype(np.int32).ravel() + largest, model)
    return coder.get_compressed()


def decode(words: np.ndarray, tables: Tables) -> np.ndarray:
    """Undoes `encode`."""
    import constriction

    coder, models = constriction.stream.stack.AnsCoder(words), list(map(_model, tables.levels))
    classes = tables.channel_classes, tables.column_classes
    integers = np.zeros(list(map(len, classes)), np.int8)
    for table, piece in _pieces(integers, *classes):
        model, largest = models[table]
        if largest:
            piece[...] = (coder.decode(model, piece.size) - largest).reshape(piece.shape)
    require(coder.is_empty(), "a stream of integers is longer than its weight")
    rows, columns = (np.argsort(np.argsort(each, kind="stable")) for each in classes)
    return integers.take(rows, 0).take(columns, 1)


def mean_bits(integers: np.ndarray, counts: np.ndarray) -> float:
    """About the bits for each value, from a sample of channels that each stand for `counts`."""
    sizes = np.abs(integers)
    tables = _classes(sizes, 1)[:, None].astype(np.intp) + _classes(sizes, 0)
    weights = np.repeat(counts / counts.sum() / sizes.shape[1], sizes.shape[1])
    shares = np.bincount((tables * MAGNITUDES + sizes).ravel(), weights, 64 * MAGNITUDES)
    shares = shares.reshape(-1, MAGNITUDES)
    in_table = shares / np.maximum(shares.sum(1, keepdims=True), 1e-300)
    signs = shares[:, 1:].sum()
    return float(signs - (shares * np.log2(np.maximum(in_table, 1e-300))).sum())


def _classes(sizes: np.ndarray, axis: int) -> np.ndarray:
    """The logarithm of the mean along `axis`, in half octaves from the lowest."""
    count = sizes.shape[axis]
    if count < _VALUES_FOR_CLASSES:
        return np.zeros(sizes.shape[1 - axis], np.uint8)
    means = np.maximum(sizes.sum(axis, dtype=np.int64) / count, max(_LEAST_MEAN, 0.5 / count))
    width = 1 if count >= _VALUES_FOR_FINE_CLASSES else 2
    classes = np.rint(2 * np.log2(means) / width) * width
    return (classes - classes.min()).astype(np.uint8)


def _sorted(matrix: np.ndarray, by_channel: np.ndarray, by_column: np.ndarray) -> np.ndarray:
    rows, columns = (np.argsort(each, kind="stable") for each in (by_channel, by_column))
    return matrix.take(rows, 0).take(columns, 1)


def _pieces(
    matrix: np.ndarray, by_channel: np.ndarray, by_column: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Views of a matrix that is sorted by class, in the stream's order, each with its table."""
    for (a, rows), (b, columns) in itertools.product(_runs(by_channel), _runs(by_column)):
        block = matrix[rows, columns]
        yield from ((a + b, block[part]) for part in blockwise.slices(*block.shape))


def _runs(classes: np.ndarray) -> list[tuple[int, slice]]:
    """Each class that occurs, and where it lies once the classes are sorted."""
    counts = np.bincount(classes)
    ends = np.cumsum(counts)
    return [(int(c), slice(ends[c] - counts[c], ends[c])) for c in np.flatnonzero(counts)]


def _model(levels: np.ndarray) -> tuple[Any, int]:
    """The coder's model for one table, and its largest magnitude. If that is 0, it needs none."""
    import constriction

    largest = int(np.flatnonzero(levels).max(initial=0))
    if not largest:
        return None, 0
    signed = levels[np.abs(np.arange(-largest, largest + 1))].astype(np.int64) % 128
    # 16, 19, 23 and 27 are about a quarter of an octave apart.
    weights = (np.array([16, 19, 23, 27])[signed % 4] << signed // 4) * (signed > 0)
    # constriction adds 1 to each frequency. It has nothing to round, as these are whole numbers
    # with the right sum, and so every machine gets the same model.
    spare = _TOTAL_FREQUENCY - len(weights)
    frequencies = weights * spare // max(weights.sum(), 1)
    frequencies[largest] += spare - frequencies.sum()
    return constriction.stream.model.Categorical(frequencies.astype(float), perfect=False), largest
