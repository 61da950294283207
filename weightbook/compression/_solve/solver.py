"""Lists each weight's candidates, and makes the codebooks for an allocation of them."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model, _report, clustering
from weightbook._base import terminal
from weightbook._codebooks import Codebook
from weightbook._model import Weight
from weightbook.compression import _objective, _record, _running, _runtimes
from weightbook.compression._measure import calibration
from weightbook.compression._measure.sizes import RuntimeSizes, Sizes
from weightbook.compression._objective import Objective
from weightbook.compression._plan import MAX_BITS, Choice
from weightbook.compression._selection import Selection
from weightbook.compression._solve import tuning
from weightbook.compression._solve.allocation import (
    Allocation,
    Candidate,
    Frontier,
    total_bytes,
    total_loss,
    without_slow_blocks,
)
from weightbook.compression._solve.fitting import Fitter
from weightbook.compression._solve.grid_fitting import GridFitter

# The sensitivity that a plan shows is the error of that weight alone, at this common width.
_SENSITIVITY_BITS = 4
# A codebook per channel is a candidate only with this many values for each centroid. With fewer,
# the centroids take more than 4 bits for each value.
_MIN_VALUES_PER_CENTROID = 8
# Mixed bits come in steps of an eighth, so that a budget can be met closely.
_MIXED_BITS = [eighths / 8 for eighths in range(9, 8 * (MAX_BITS - 1) + 1)]
# Stands for a loss that overflowed, since the allocation must be able to subtract it.
_HUGE_LOSS = 1e12


@dataclasses.dataclass(frozen=True)
class Solution:
    """A compressed model, before it is wrapped.

    Attributes:
        allocation: The candidate that each weight got.
        contents: The codebooks, and the new values of the vectors that were tuned.
        loss: As tuning measured it or, without calibration data, as it was estimated.
    """

    allocation: Allocation
    contents: tuning.Contents
    loss: float


class Solver:
    """Measures a model once, and can then solve for any allocation. It never changes the model.

    Attributes:
        candidates: For each weight, the ways to store it that the user's arguments allow.
        fixed_bytes: The part of the file that no allocation changes.
        value_count: How many values those weights have.
    """

    def __init__(
        self,
        model: keras.Model,
        selection: Selection,
        sizes: Sizes | RuntimeSizes,
        batches: list[Any],
        objective: Objective | None,
        tuning_steps: int | None,
        verbose: bool,
    ) -> None:
        self._model, self._selection, self._batches = model, selection, batches
        self._objective, self._verbose = objective, verbose
        self._kind = objective.kind if objective else None
        weights = selection.eligible
        self.fixed_bytes = sizes.fixed
        self.value_count = sum(math.prod(weight.variable.shape) for weight in weights)

        multiplications: dict[str, float] = {}
        if objective is None:
            curvatures = {
                w.key: calibration.uniform_curvature(w, 1 / len(weights)) for w in weights
            }
        else:
            curvatures, multiplications = calibration.calibrate(
                model, weights, batches, objective, verbose
            )
            default_steps = tuning.default_steps(sum(multiplications.values()), len(batches))
            self._tuning_steps = default_steps if tuning_steps is None else tuning_steps

        self.candidates: dict[str, list[Candidate]] = {}
        # The record describes the usual candidates, whatever the user's arguments allow.
        self._usual_candidates: dict[str, list[Candidate]] = {}
        self._sensitivities: dict[str, float] = {}
        self._fitters: dict[str, Fitter | GridFitter] = {}
        self._last_fitted: dict[str, tuple[Choice, Codebook]] = {}
        for weight in terminal.track("Measuring weight", weights, show=verbose):
            # A Hessian is large, so each is dropped as soon as its fitter has factored it.
            self._fitters[weight.key] = _fitter(
                weight, curvatures.pop(weight.key), selection.runtime
            )
            self._list_candidates(weight, sizes)
        self.candidates = without_slow_blocks(self.candidates, multiplications)

    def solve(self, allocation: Allocation) -> Solution:
        """Fits the codebooks and, with calibration data, tunes them."""
        contents: tuning.Contents = {}
        chosen = [(key, each.choice) for key, each in allocation.items() if each.choice]
        for key, choice in terminal.track("Clustering weight", chosen, show=self._verbose):
            fitter = self._fitters[key]
            # The allocations that a search tries have many choices in common.
            if key not in self._last_fitted or self._last_fitted[key][0] != choice:
                self._last_fitted[key] = choice, fitter.fit(choice)
            contents[fitter.weight] = self._last_fitted[key][1]
        if self._objective is None or not contents:
            return Solution(allocation, contents, total_loss(allocation))
        contents |= {
            weight: _model.values_of(weight.variable) for weight in self._selection.tunable
        }
        contents, loss = tuning.tune(
            self._model, contents, self._batches, self._objective, self._tuning_steps, self._verbose
        )
        return Solution(allocation, contents, loss)

    def output_error(self, solution: Solution, held_out: list[Any]) -> float:
        """The relative error of the outputs: the worse of that in calibration and on these."""
        values = {w: tf.constant(_codebooks.dense(c)) for w, c in solution.contents.items()}
        run_both = _model.trace_for_batches(
            lambda x: [_running.outputs(self._model, x, each) for each in ({}, values)],
            [*self._batches, *held_out],
        )
        worst = 0.0
        for batches in filter(None, (self._batches, held_out)):
            error = _objective.RelativeError()
            for x in batches:
                error.add(*run_both(x))
            worst = max(worst, error.result())
        return worst

    def record(self, solution: Solution) -> dict[str, Any]:
        """What was chosen and measured, to keep with the model."""
        entries = {
            key: _record.for_weight(candidate.choice, self._sensitivities[key])
            for key, candidate in solution.allocation.items()
        }
        for weight, content in solution.contents.items():
            if isinstance(content, Codebook):
                original = _model.values_of(weight.variable)
                entries[weight.key] |= _report.weight_statistics(original, content, has_latent=True)
        size = self.fixed_bytes + total_bytes(solution.allocation)
        error = _objective.reported_error(self._kind, solution.loss)
        summary = _record.for_model(self._kind, self._curve(), size, error)
        if self._selection.runtime:
            summary["runtime"] = self._selection.runtime
        return {"summary": summary, "weights": entries}

    def _list_candidates(self, weight: Weight, sizes: Sizes | RuntimeSizes) -> None:
        key, fitter, runtime = weight.key, self._fitters[weight.key], self._selection.runtime
        usual = _runtimes.choices(weight, runtime) if runtime else _usual_choices(weight)
        # In a runtime, a kernel in floats would be slow, and 8 bits lose next to nothing.
        allowed: list[Choice | None] = [*usual] if runtime else [*usual, None]
        if key in self._selection.settled:
            allowed = self._selection.allowed_choices(weight)
        losses = fitter.estimate_losses(list(dict.fromkeys(filter(None, [*usual, *allowed]))))
        by_choice: dict[Choice | None, Candidate] = {
            None: Candidate(None, sizes.of_floats(weight), 0)
        }
        for choice, loss in losses.items():
            size = sizes.of(weight, choice, fitter.spec(choice))
            by_choice[choice] = Candidate(choice, size, loss if math.isfinite(loss) else _HUGE_LOSS)
        self.candidates[key] = [by_choice[choice] for choice in allowed]
        self._usual_candidates[key] = [by_choice[choice] for choice in (*usual, None)]
        least = min(losses[choice] for choice in usual if choice.bits == _SENSITIVITY_BITS)
        self._sensitivities[key] = _objective.reported_error(self._kind, least)

    def _curve(self) -> list[list[float]]:
        """The estimated error at evenly spaced sizes, from 1 bit for each value to the most."""
        frontier = Frontier(self._usual_candidates)
        sizes = np.add(frontier.sizes, self.fixed_bytes)
        largest = min(sizes[-1], sizes[0] + self.value_count * (MAX_BITS - 1) / 8)
        marks = np.linspace(sizes[0], largest, _record.CURVE_POINTS)
        return [
            [int(sizes[i]), _objective.reported_error(self._kind, frontier.losses[i])]
            for i in np.unique(np.searchsorted(sizes, marks, "right") - 1)
        ]


def _fitter(
    weight: Weight, curvature: calibration.Curvature, runtime: str | None
) -> Fitter | GridFitter:
    if _runtimes.has_grids(runtime):
        return GridFitter(weight, curvature)
    return Fitter(weight, curvature, one_table=runtime == "micro")


def _usual_choices(weight: Weight) -> list[Choice]:
    """The choices that are considered for a weight, unless the user settles it."""
    channels, columns = calibration.matrix_shape(weight)
    widths = range(1, MAX_BITS + 1)
    choices = [Choice(bits, "tensor") for bits in widths]
    if channels > 1:
        choices += [
            Choice(b, "channel") for b in widths if _MIN_VALUES_PER_CENTROID * 2**b <= columns
        ]
        if clustering.can_be_grouped(weight):
            choices += [Choice(bits, "group") for bits in widths]
            choices += [Choice(bits, "mixed") for bits in _MIXED_BITS]
    return choices
