"""Fits codebooks to one weight, and estimates what each choice would lose."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from weightbook import _codebooks, _model, clustering
from weightbook._codebooks import Codebook, Grouping
from weightbook._model import Weight
from weightbook.compression import _compensation
from weightbook.compression._calibration import Curvature
from weightbook.compression._plan import MAX_BITS, Choice

_ROUNDS = 3
_STRETCHES = 0.85, 0.93, 1.08, 1.2
_MAX_EXACT_SIZE = 2**18
_SAMPLED_CHANNELS = 96
# About the share of a channel's energy that is lost at 1, 2, ... bits.
_LOSS_AT_WIDTH = np.array([0.45, 0.14, 0.04, 0.011, 0.003, 8e-4, 2e-4, 5e-5])
# Groups are added until their centroids would be this share of the weight's bytes.
_CENTROID_SHARE = 0.02
_MAX_SHAPES = 16


@dataclasses.dataclass(frozen=True)
class _Task:
    """Values `[columns, channels]` to round, and the codebooks that they are to have."""

    values: np.ndarray
    importance: np.ndarray
    feedbacks: list[_compensation.Feedback]
    groups: np.ndarray
    bits: tuple[int, ...]

    def centroids(self, targets: np.ndarray, exact: bool = False) -> np.ndarray:
        """k-means of `targets`, each weighted by what its rounding error costs."""
        pivots = np.concatenate([feedback.pivots for feedback in self.feedbacks])
        pivots, k = (pivots / pivots.max()).astype(np.float32), 2 ** max(self.bits)
        if len(self.bits) == len(self.groups) and len(set(self.bits)) == 1:
            rows = targets.T[np.argsort(self.groups)]
            parts = np.array_split(rows, min(len(rows), -(-rows.size // 2**20)))
            return np.concatenate(
                [
                    _codebooks.weighted_centroids(p, np.broadcast_to(pivots, p.shape), k, exact)
                    for p in parts
                ]
            )
        table = np.zeros((len(self.bits), k), np.float32)
        for group, bits in enumerate(self.bits):
            members = np.flatnonzero(self.groups == group)
            costs = (self.importance[members] / self.importance[members].max()).astype(np.float32)
            values, weights = targets.take(members, 1), np.outer(pivots, costs + 1e-12)
            found = _codebooks.weighted_centroids(
                values.reshape(1, -1), weights.reshape(1, -1), 2**bits, exact
            )
            table[group] = np.pad(found[0], (0, k - 2**bits), "edge")
        return table


def wants_column_factors(weight: Weight) -> bool:
    """The rows of an embedding share a large mean, and some of its columns dwarf the others."""
    return clustering.is_looked_up(weight)


class Fitter:
    """One weight and its curvature."""

    def __init__(self, weight: Weight, curvature: Curvature) -> None:
        self.weight, self.axis = weight, clustering.channel_axes(weight)
        self.can_be_grouped = clustering.can_be_grouped(weight)
        self._importance, self._is_measured = curvature.importance, curvature.is_measured
        self._feedbacks = [_compensation.Feedback.of(block) for block in curvature.blocks]
        self._columns: np.ndarray | None = None
        self._column_feedbacks = self._feedbacks
        matrix = self._matrix()
        self.columns, self.channels = matrix.shape
        if self.can_be_grouped and wants_column_factors(weight):
            spreads = matrix.std(1)
            factors = np.maximum(spreads / (spreads.mean() or 1), 0.01)
            self._columns = np.stack([factors, matrix.mean(1)])
            self._column_feedbacks = _compensation.scaled(self._feedbacks, factors)
            matrix = self._without_columns(matrix)

        pivots = np.concatenate([feedback.pivots for feedback in self._column_feedbacks])
        shares = (pivots / pivots.sum()).astype(np.float32)
        squares = np.square(matrix / (np.abs(matrix).max() or 1))
        energies = (shares @ squares).astype(np.float64)
        relative = np.sqrt(energies / (energies.mean() or 1))
        self._scales = np.where(energies > 0, np.clip(relative, 1e-4, 1e4), 0).astype(np.float16)
        self._stakes = self._importance * np.maximum(relative, 1e-4) ** 2
        tails = shares @ np.square(squares, out=squares) / np.maximum(energies**2, 1e-300)
        self._tail_ranks = np.argsort(np.argsort(-tails, kind="stable"))

    def outline(self, choice: Choice) -> Codebook:
        """A codebook with the size and groups that `fit` will give, and no content."""
        shape, dtype = tuple(self.weight.variable.shape), self.weight.variable.dtype
        indices = np.broadcast_to(np.uint8(0), shape)
        groups, bits = self._groups(choice)
        centroids = np.broadcast_to(np.zeros((), dtype), (len(bits), 2 ** max(bits)))
        if choice.granularity == "tensor":
            return Codebook(centroids[0], indices)
        if choice.granularity == "channel":
            return Codebook(centroids, indices, self.axis)
        grouping = Grouping(groups.astype(np.uint8), bits, self._scales, self._columns)
        return Codebook(centroids, indices, self.axis, grouping)

    def fit(self, choice: Choice) -> Codebook:
        """Takes turns at k-means and at rounding, which moves the values that k-means is for."""
        task = self._task(self._matrix(), choice, np.arange(self.channels), 1.0)
        targets, best = task.values, None
        compensates = any(feedback.carry is not None for feedback in task.feedbacks)
        # Lloyd's algorithm falls short only where a codebook has few values.
        is_short = choice.granularity == "channel" or task.values.size <= _MAX_EXACT_SIZE
        for rounds_left in reversed(range(_ROUNDS if compensates else 1)):
            centroids = task.centroids(targets, exact=is_short and not rounds_left)
            if self.weight.variable.constraint is not None:  # Keeps a bound such as NonNeg.
                centroids = np.clip(centroids, task.values.min(), task.values.max())
            table = _compensation.Table(centroids, task.groups)
            indices, targets, losses = _compensation.rounded(task.values, table, task.feedbacks)
            if best is None or losses @ task.importance < best[0]:
                best = losses @ task.importance, centroids, indices, losses
        assert best is not None
        _, centroids, indices, losses = best
        outline, axis = self.outline(choice), self.axis or ()
        if outline.grouping is not None:
            scales = self._best_scales(task, centroids, indices, losses)
            grouping = dataclasses.replace(outline.grouping, scales=scales)
            outline = dataclasses.replace(outline, grouping=grouping)
        shape = np.moveaxis(outline.indices, axis, range(len(axis))).shape
        indices = np.moveaxis(indices.T.reshape(shape), range(len(axis)), axis)
        centroids = centroids.reshape(outline.centroids.shape).astype(outline.centroids.dtype)
        return dataclasses.replace(outline, centroids=centroids, indices=indices.copy())

    def losses(self, choices: Sequence[Choice]) -> list[float]:
        """What each choice would add to the loss, from trying it on some of the channels."""
        widths = {c: self._widths(c.bits) for c in choices if c.granularity == "mixed"}
        tried = [choice for choice in choices if choice not in widths]
        tried += [Choice(int(b), "group") for each in widths.values() for b in np.unique(each)]
        found = self._try(list(dict.fromkeys(tried)))
        for choice, each in widths.items():
            shares = np.bincount(each, self._stakes) / self._stakes.sum()
            found[choice] = sum(s * found[Choice(b, "group")] for b, s in enumerate(shares) if s)
        return [found[choice] for choice in choices]

    def _best_scales(
        self, task: _Task, centroids: np.ndarray, indices: np.ndarray, losses: np.ndarray
    ) -> np.ndarray:
        """Tries a few other scales for each channel, and updates `indices` where one is better."""
        table, best = _compensation.Table(centroids, task.groups), self._scales.copy()
        for stretch in _STRETCHES:
            scales = (self._scales.astype(np.float32) * stretch).astype(np.float16)
            ratios = np.where(scales > 0, scales / np.maximum(self._scales, 1e-4, dtype="f4"), 1)
            others, _, costs = _compensation.rounded(task.values / ratios, table, task.feedbacks)
            better = costs * ratios**2 < losses
            losses = np.where(better, costs * ratios**2, losses)
            best[better] = scales[better]
            np.copyto(indices, others, where=better)
        return best

    def _try(self, choices: list[Choice]) -> dict[Choice, float]:
        channels, counts = np.arange(self.channels), np.ones(self.channels)
        if self.channels > _SAMPLED_CHANNELS:
            chances = (self._stakes / self._stakes.sum() + 1 / self.channels) / 2
            marks = (np.arange(_SAMPLED_CHANNELS) + 0.5) / _SAMPLED_CHANNELS
            channels, hits = np.unique(
                np.searchsorted(np.cumsum(chances), marks), return_counts=True
            )
            counts = hits / (_SAMPLED_CHANNELS * chances[channels])
        matrix = self._matrix(channels)
        tasks = {choice: self._task(matrix, choice, channels, counts) for choice in choices}
        found = {}
        # Side by side, since most of the time for a narrow matrix is Python's for each column.
        for feedbacks in {id(task.feedbacks): task.feedbacks for task in tasks.values()}.values():
            alike = {choice: task for choice, task in tasks.items() if task.feedbacks is feedbacks}
            k = 2 ** max(max(task.bits) for task in alike.values())
            tables = [task.centroids(task.values)[task.groups] for task in alike.values()]
            table = np.concatenate(
                [np.pad(t, [(0, 0), (0, k - t.shape[1])], "edge") for t in tables]
            )
            values = np.hstack([task.values for task in alike.values()])
            search = _compensation.Table(table, np.arange(len(table)))
            losses = _compensation.rounded(values, search, feedbacks)[2].reshape(len(alike), -1)
            for (choice, task), each in zip(alike.items(), losses, strict=True):
                found[choice] = float(each @ task.importance)
        return found

    def _task(
        self, matrix: np.ndarray, choice: Choice, channels: np.ndarray, counts: np.ndarray | float
    ) -> _Task:
        """For `matrix`, which has these channels, each standing for `counts` of them."""
        groups, bits = self._groups(choice)
        present, groups = np.unique(groups[channels], return_inverse=True)
        bits, importance = tuple(bits[g] for g in present), self._importance[channels] * counts
        if choice.granularity in ("tensor", "channel"):
            return _Task(matrix, importance, self._feedbacks, groups, bits)
        scales = np.maximum(self._scales[channels].astype(np.float32), 1e-4)
        values = self._without_columns(matrix) / scales
        return _Task(values, importance * scales**2, self._column_feedbacks, groups, bits)

    def _groups(self, choice: Choice) -> tuple[np.ndarray, tuple[int, ...]]:
        """The codebook of each channel, and the bits of each codebook."""
        bits, channels = int(choice.bits), self.channels
        if choice.granularity == "tensor":
            return np.zeros(channels, np.intp), (bits,)
        if choice.granularity == "channel":
            return np.arange(channels), (bits,) * channels
        is_mixed = choice.granularity == "mixed"
        widths = self._widths(choice.bits) if is_mixed else np.full(channels, bits)
        # Channels with tails of like weight go together, and the heaviest nearly alone.
        affordable = _CENTROID_SHARE * widths.sum() * self.columns / 32
        shapes = int(np.clip(affordable / (2 ** np.unique(widths)).sum(), 1, _MAX_SHAPES))
        kinds = (np.log1p(self._tail_ranks) / np.log(channels + 1) * shapes).astype(np.intp)
        present, groups = np.unique(widths * shapes + kinds, return_inverse=True)
        return groups, tuple((present // shapes).tolist())

    def _widths(self, mean: float) -> np.ndarray:
        """Hands out one bit after another, each to the channel where it gains the most."""
        widest = min(MAX_BITS, max(6, int(mean) + 2))  # Wide codebooks slow down training.
        # Without data, a channel of small values may matter as much as any.
        stakes = self._stakes if self._is_measured else self._stakes**0.01
        gains = np.outer(stakes, -np.diff(_LOSS_AT_WIDTH[:widest])).ravel()
        count = int((mean - 1) * self.channels)
        chosen = np.argsort(-gains, kind="stable")[:count]
        return 1 + np.bincount(chosen // (widest - 1), minlength=self.channels)

    def _matrix(self, channels: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The values as float32 `[columns, channels]`."""
        values, axis = _model.values_of(self.weight.variable), self.axis or ()
        rows = np.moveaxis(values, axis, range(len(axis))).reshape(len(self._importance), -1)
        return np.ascontiguousarray(rows[channels].T, np.float32)

    def _without_columns(self, matrix: np.ndarray) -> np.ndarray:
        if self._columns is None:
            return matrix
        return (matrix - self._columns[1, :, None]) / self._columns[0, :, None]
