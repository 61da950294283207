"""How far a file's output is from the model's, in each part that has a scale of its own."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

# Outputs beyond this stand for infinity, as masked logits do. They would drown all others.
_HUGE = 1e8
# See `_relative_error`. Without this floor, nearly constant outputs would fail by rounding alone.
_MIN_SPREAD = 0.1
# Values that are so many times smaller than others are a part of their own.
_PART_RATIO = 8
# Fewer values may be small by chance.
_MIN_PART_VALUES = 8
# A last axis up to this long may hold columns that each have a unit of their own.
_MAX_COLUMNS = 64
# A smaller part may be nothing but what float32 leaves of a zero.
_MIN_PART = 2e-4
# A softmax turns a small change of its logits into a large one of its probabilities.
_SOFTMAX_GAIN = 2


@dataclasses.dataclass(frozen=True)
class Error:
    """That of one output, or of a part of it.

    Attributes:
        share: The RMS difference over the RMS. For integers, the share of values that differ.
        where: The output's name, with the positions of the part.
        gain: How many times larger the same noise shows here than in other outputs.
    """

    share: float
    where: str = ""
    gain: float = 1

    @property
    def level(self) -> float:
        """What the limits are for."""
        return self.share / self.gain


def worst(name: str, expected: list[np.ndarray], actual: list[np.ndarray]) -> Error:
    """For one output in several batches."""
    if [y.shape for y in expected] != [y.shape for y in actual]:
        return Error(math.inf, f"the shape of {name}")
    if expected[0].dtype.kind != "f":
        pairs = zip(expected, actual, strict=True)
        differ = np.concatenate([np.ravel(a.astype(b.dtype) != b) for a, b in pairs])
        return Error(float(differ.sum() / max(differ.size, 1)), name)
    values, changes = [], []
    for a, b in zip(expected, actual, strict=True):
        is_usual = np.abs(a) < _HUGE
        if not np.allclose(a[~is_usual], b[~is_usual], 0.1, equal_nan=True):
            return Error(math.inf, name)
        values.append(np.atleast_1d(np.where(is_usual, a, 0)))
        changes.append(np.atleast_1d(np.where(is_usual, b, 0)) - values[-1])
    if all(map(_are_probabilities, values)):
        return Error(_relative_error(values, changes), name, _SOFTMAX_GAIN)
    errors = [Error(_relative_error(values, changes), name)]
    least = _MIN_PART * min(max(np.abs(y).max(initial=0) for y in values), 1)
    for axis, positions in _parts(values):
        own, moved = ([y.take(positions, axis) for y in each] for each in (values, changes))
        where = f"{name}[{':, ' * axis}{_as_ranges(positions)}]"
        errors.append(Error(_relative_error(own, moved, least), where))
    return max(errors, key=lambda error: error.share)


def _are_probabilities(y: np.ndarray) -> bool:
    return bool(y.ndim > 1 and y.size and y.min() >= 0 and np.allclose(y.sum(-1), 1, 1e-3))


def _relative_error(values: list[np.ndarray], changes: list[np.ndarray], least: float = 0) -> float:
    """The RMS change over the RMS, which counts as no less than `least`.

    Logits can share an offset that is far larger than the differences between them, which are
    what counts. So the same is measured with the mean of the last axis taken out, and the worse
    of the two is the error.
    """
    sums = np.zeros((2, 2))  # The squares of the values and of the changes; plain and centred.
    for i, arrays in enumerate([values, changes]):
        for y in arrays:
            centred = y - y.mean(-1, keepdims=True) if y.ndim > 1 and y.shape[-1] > 1 else y
            sums[i] += [np.square(each).sum(dtype=float) for each in (y, centred)]
    floor = max(_MIN_SPREAD**2 * sums[0, 0], least**2 * sum(y.size for y in values))
    sizes = np.maximum(sums[0], floor) + np.finfo("float32").tiny
    return float(np.nan_to_num(np.sqrt(sums[1] / sizes).max(), nan=math.inf, posinf=math.inf))


def _parts(values: list[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
    """An axis, and the positions on it whose values are far smaller than those at others."""
    rank = values[0].ndim
    for axis in range(1, rank):
        if len({y.shape[axis] for y in values}) > 1 or not all(y.size for y in values):
            continue
        others = tuple(a for a in range(rank) if a != axis)
        sizes = np.max([np.abs(y).max(others) for y in values], 0)
        # Scores that are all from 0 to 1 are on one scale, however rare a class is.
        are_scores = np.all([((y >= 0) & (y <= 1)).all(others) for y in values], 0)
        sizes[are_scores] = sizes[are_scores].max(initial=0)
        # A unit that is seldom active has small values for that reason.
        sizes[np.mean([(y != 0).mean(others) for y in values], 0) < 0.5] = 0
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        starts, count = [0], sum(y.size for y in values) // len(sizes)
        # Along an image or a vocabulary, sizes also drift. There only a jump starts a part.
        are_columns = axis == rank - 1 and len(sizes) <= _MAX_COLUMNS and count >= _MIN_PART_VALUES
        for i in range(1, len(order)):
            larger = order[starts[-1] if are_columns else i - 1]
            if sizes[larger] > _PART_RATIO * sizes[order[i]]:
                starts.append(i)
        for start, end in itertools.pairwise([*starts[1:], len(order)]):
            if (end - start) * count >= _MIN_PART_VALUES:
                yield axis, np.sort(order[start:end])


def _as_ranges(positions: np.ndarray) -> str:
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    texts = [f"{run[0]}:{run[-1] + 1}" if len(run) > 1 else str(run[0]) for run in runs[:3]]
    return " and ".join(texts) + " and more" * (len(runs) > 3)
