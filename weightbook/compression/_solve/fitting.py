"""Fits codebooks to one weight, and estimates what each choice of codebooks would lose."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from weightbook import _codebooks, _kmeans, _stacking
from weightbook._codebooks import Codebook, Spec
from weightbook._model import Weight
from weightbook.compression._measure.calibration import Curvature
from weightbook.compression._plan import Choice
from weightbook.compression._solve import matrix
from weightbook.compression._solve.channel_feedback import ChannelFeedback
from weightbook.compression._solve.compensation import CentroidSearch, FactoredHessian
from weightbook.compression._solve.grouping import MIN_SCALE, Channels

# A channel's RMS is only a first guess at its best scale, so these multiples are tried.
_SCALE_MULTIPLES = 1.0, 0.85, 0.93, 1.08, 1.2
# Lloyd's algorithm falls short of the optimum only where a codebook has few values. Up to this
# size, and for a codebook per channel, the slower exact method is used.
_MAX_EXACT_SIZE = 2**16
# k-means takes this many values at a time, which bounds its temporary arrays.
_KMEANS_CHUNK_SIZE = 2**20
# k-means takes no cost of zero.
_LEAST_COST = 1e-12


@dataclasses.dataclass(frozen=True)
class _Problem:
    """Values to round, what their errors cost, and the codebooks that they are to have.

    Attributes:
        values: `[columns, channels]`, already divided by any scales.
        importance: Of each channel.
        hessian: Over the columns.
        groups: The codebook of each channel.
        lengths: The centroids to find for each codebook. A zero that is kept is not among them.
    """

    values: np.ndarray
    importance: np.ndarray
    hessian: FactoredHessian
    groups: np.ndarray
    lengths: tuple[int, ...]

    def kmeans(self, targets: np.ndarray, exact: bool = False) -> np.ndarray:
        """Centroids `[codebooks, k]` for `targets`, each weighted by what its error costs."""
        column_costs = (self.hessian.costs / self.hessian.costs.max()).astype(np.float32)
        k = max(self.lengths)
        if len(self.lengths) == len(self.groups) and len(set(self.lengths)) == 1:
            # Each codebook has one channel, so many can be solved in one call.
            channels = np.argsort(self.groups)
            count = min(len(channels), math.ceil(targets.size / _KMEANS_CHUNK_SIZE))
            return np.concatenate(
                [
                    self._fit(targets.T[part], column_costs, self.values.T[part], k, exact)
                    for part in np.array_split(channels, count)
                ]
            )
        centroids = np.zeros((len(self.lengths), k), np.float32)
        for group, length in enumerate(self.lengths):
            members = np.flatnonzero(self.groups == group)
            importance = self.importance[members] / self.importance[members].max()
            costs = np.outer(column_costs, importance.astype(np.float32) + _LEAST_COST)
            own, values = (each.take(members, 1).reshape(1, -1) for each in (targets, self.values))
            found = self._fit(own, costs.reshape(1, -1), values, length, exact)
            centroids[group] = _codebooks.padded(found, k)[0]
        return centroids

    def _fit(
        self, rows: np.ndarray, costs: np.ndarray, values: np.ndarray, k: int, exact: bool
    ) -> np.ndarray:
        """k centroids for each row of targets, which were these `values` before they were moved."""
        costs = np.broadcast_to(costs, rows.shape)
        if self.hessian.keeps_zeros:  # Each zero stands in as a copy of another value, at no cost.
            other = np.take_along_axis(rows, np.abs(values).argmax(1)[:, None], 1)
            rows, costs = (
                np.where(values == 0, other, rows),
                np.where(values == 0, _LEAST_COST**2, costs),
            )
        return _kmeans.weighted_centroids(rows, costs, k, exact)


class Fitter:
    """Fits codebooks to one weight, given its curvature."""

    def __init__(self, weight: Weight, curvature: Curvature, one_table: bool = False) -> None:
        """With `one_table`, "group" is one codebook and a scale for each channel, and no more."""
        self.weight = weight
        self._axis = weight.channel_axes
        self._feedback = ChannelFeedback(curvature)
        self._importance = self._feedback.importance
        self._hessian = FactoredHessian.of(curvature.blocks, curvature.keeps_zeros)
        # Grouped codebooks fit the matrix after its columns are normalized, if they are.
        self._column_factors: np.ndarray | None = None
        self._grouped_hessian = self._hessian
        values = matrix.read(weight)
        wants_factors = matrix.wants_column_factors(weight, curvature) and not one_table
        if wants_factors and _stacking.can_be_grouped(weight):
            self._column_factors = matrix.column_factors(values)
            self._grouped_hessian = self._hessian.scaled(self._column_factors[0])
        self._channels = Channels(
            matrix.without_factors(values, self._column_factors),
            self._grouped_hessian.costs,
            self._importance,
            curvature.is_measured,
            one_table,
        )

    def spec(self, choice: Choice) -> Spec:
        """How `fit` will store the weight, which is enough to know its size."""
        shape, dtype = self.weight.shape, self.weight.variable.dtype
        groups, bits = self._channels.groups(choice)
        axis = None if choice.granularity == "tensor" else self._axis
        spec = Spec(
            shape, dtype, int(self._lengths(choice).max()) + self._hessian.keeps_zeros, axis
        )
        if choice.granularity in ("tensor", "channel"):
            return spec
        spec = dataclasses.replace(
            spec, group_bits=bits, column_factors=self._column_factors is not None
        )
        return spec.with_group_sizes({"groups": groups})

    def fit(self, choice: Choice) -> Codebook:
        """Finds the centroids, the indices and any scales."""
        spec = self.spec(choice)
        problem = self._problem(
            matrix.read(self.weight), choice, np.arange(len(self._importance)), 1.0
        )
        is_exact = choice.granularity == "channel" or problem.values.size <= _MAX_EXACT_SIZE
        centroids = self._centroids(problem, is_exact)
        has_scales = "channel_scales" in spec.arrays()
        indices, scales = self._round(problem, centroids, has_scales)
        if self._hessian.keeps_zeros:  # Index 0 is zero, and no other may be.
            centroids = np.pad(np.where(centroids == 0, MIN_SCALE, centroids), [(0, 0), (1, 0)])
            indices = (indices + 1) * (problem.values != 0)
        arrays = {
            "centroids": spec.from_table(centroids.reshape(spec.table_shape)),
            "groups": problem.groups,
            "columns": self._column_factors,
            "indices": matrix.in_shape(indices, spec.shape, self.weight),
        }
        return Codebook.from_arrays(
            spec, arrays | ({"channel_scales": scales} if has_scales else {})
        )

    def estimate_losses(self, choices: Sequence[Choice]) -> dict[Choice, float]:
        """What each choice would add to the loss."""
        # Mixed bits are not tried. Their loss is a blend of the losses of groups at each width.
        mixed = {
            c: self._channels.mixed_widths(c.bits) for c in choices if c.granularity == "mixed"
        }
        to_try = [choice for choice in choices if choice not in mixed]
        to_try += [Choice(int(b), "group") for widths in mixed.values() for b in np.unique(widths)]
        losses = self._try_on_sample(list(dict.fromkeys(to_try)))
        sensitivities = self._channels.sensitivities
        for choice, widths in mixed.items():
            shares = np.bincount(widths, sensitivities) / sensitivities.sum()
            losses[choice] = sum(
                share * losses[Choice(bits, "group")] for bits, share in enumerate(shares) if share
            )
        return {choice: losses[choice] for choice in choices}

    def _centroids(self, problem: _Problem, is_exact: bool) -> np.ndarray:
        """Rounding moves the values, so k-means is run again on where they were moved to."""
        targets = problem.values
        if problem.hessian.has_feedback:
            search = CentroidSearch(problem.kmeans(targets), problem.groups)
            targets = problem.hessian.round(targets, search).targets
        centroids = problem.kmeans(targets, is_exact)
        if self.weight.variable.constraint is not None:  # Keeps a bound such as NonNeg.
            centroids = np.clip(centroids, problem.values.min(), problem.values.max())
        return centroids

    def _round(
        self, problem: _Problem, centroids: np.ndarray, has_scales: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The indices, and for each channel the best of a few scales."""
        first = self._channels.scales if has_scales else np.ones(len(problem.groups), np.float16)
        multiples = np.array(_SCALE_MULTIPLES if has_scales else [1], np.float32)
        indices, chosen = np.empty(problem.values.shape, np.uint8), first.copy()

        def round_part(channels: np.ndarray, targets: np.ndarray) -> np.ndarray:
            groups, stored = problem.groups[channels], np.outer(multiples, first[channels])
            stored = stored.astype(np.float16)  # A channel of zeros keeps its scale of zero.
            scales = np.maximum(stored.astype(np.float32), MIN_SCALE / 2)
            search = CentroidSearch(centroids, np.tile(groups, len(multiples)))
            trials = problem.hessian.round(
                (targets[:, None] / scales).reshape(len(targets), -1), search
            )
            best = matrix.best_trials(trials.losses.reshape(scales.shape) * scales**2)
            indices[:, channels] = found = trials.indices.take(best, 1)
            chosen[channels] = stored.take(best)
            rounded = centroids[groups, found] * chosen[channels]
            return np.where(targets == 0, 0, rounded) if problem.hessian.keeps_zeros else rounded

        self._feedback.round(problem.values * first.astype(np.float32), round_part)
        return indices, chosen

    def _try_on_sample(self, choices: list[Choice]) -> dict[Choice, float]:
        """The loss of each choice after one round on some channels, scaled up to all of them."""
        channels, counts = matrix.sample_channels(self._channels.sensitivities)
        sample = matrix.read(self.weight, channels)
        by_hessian: dict[FactoredHessian, dict[Choice, _Problem]] = {}
        for choice in choices:
            problem = self._problem(sample, choice, channels, counts)
            by_hessian.setdefault(problem.hessian, {})[choice] = problem
        found = {}
        # Most of the time for a narrow matrix goes to Python's loop over the columns, so problems
        # with the same Hessian are rounded side by side as one wide matrix.
        for hessian, problems in by_hessian.items():
            k = max(max(problem.lengths) for problem in problems.values())
            centroids = np.concatenate(
                [_codebooks.padded(p.kmeans(p.values)[p.groups], k) for p in problems.values()]
            )
            values = np.hstack([problem.values for problem in problems.values()])
            search = CentroidSearch(centroids, np.arange(len(centroids)))
            all_losses = hessian.round(values, search).losses.reshape(len(problems), -1)
            for (choice, problem), losses in zip(problems.items(), all_losses, strict=True):
                found[choice] = float(losses @ problem.importance)
        return found

    def _problem(
        self, values: np.ndarray, choice: Choice, channels: np.ndarray, counts: np.ndarray | float
    ) -> _Problem:
        """`values` has only these channels, each of which stands for `counts` of them."""
        present, groups = np.unique(self._channels.groups(choice)[0][channels], return_inverse=True)
        lengths = tuple(self._lengths(choice)[present].tolist())
        importance = self._importance[channels] * counts
        if choice.granularity in ("tensor", "channel"):
            return _Problem(values, importance, self._hessian, groups, lengths)
        scales = np.maximum(self._channels.scales[channels].astype(np.float32), MIN_SCALE)
        values = matrix.without_factors(values, self._column_factors) / scales
        return _Problem(values, importance * scales**2, self._grouped_hessian, groups, lengths)

    def _lengths(self, choice: Choice) -> np.ndarray:
        """The centroids of each codebook, apart from a zero that is kept."""
        lengths = 2 ** np.array(self._channels.groups(choice)[1]) - self._hessian.keeps_zeros
        # A plain codebook may have any length, and needs a centroid on each side of zero.
        return np.maximum(lengths, 2) if choice.granularity in ("tensor", "channel") else lengths
