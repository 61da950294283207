"""Lists each weight's candidates, and makes the codebooks for an allocation of them."""

import dataclasses
import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import threadpoolctl

from weightbook import _codebooks, _report, _stacking
from weightbook._base import terminal
from weightbook._codebooks import Codebook
from weightbook._model import Weight
from weightbook.compression import _objective, _record
from weightbook.compression._measure import calibration
from weightbook.compression._measure.curvatures import Curvatures
from weightbook.compression._measure.gradients import matrix_shape
from weightbook.compression._measure.sizes import RuntimeSizes, Sizes
from weightbook.compression._objective import Objective
from weightbook.compression._plan import MAX_BITS, MIN_CODED_BITS, Choice
from weightbook.compression._running import Runner
from weightbook.compression._selection import Selection
from weightbook.compression._solve import pruning, tuning
from weightbook.compression._solve.allocation import (
    Allocation,
    Candidate,
    Frontier,
    total_bytes,
    total_loss,
    without_larger_than,
    without_slow_blocks,
)
from weightbook.compression._solve.coded_fitting import CodedFitter
from weightbook.compression._solve.fitting import Fitter
from weightbook.compression._solve.grid_fitting import GridFitter
from weightbook.compression._work_folder import WorkFolder

# The sensitivity that a plan shows is the error of that weight alone, at this common width.
_SENSITIVITY_BITS = 4
# A codebook per channel is a candidate only with this many values for each centroid. With fewer,
# the centroids take more than 4 bits for each value.
_MIN_VALUES_PER_CENTROID = 8
# Mixed bits come in steps of an eighth, so that a budget can be met closely.
_MIXED_BITS = [eighths / 8 for eighths in range(9, 8 * (MAX_BITS - 1) + 1)]
# Entropy-coded bits come in finer steps, which grow with the bits.
_CODED_BITS = [
    *(n / 32 for n in range(int(32 * MIN_CODED_BITS), 96)),
    *(n / 8 for n in range(24, 8 * MAX_BITS + 1)),
]
_SMALL_SIZE = 2**14
# With more columns than this, the products are large enough to share out.
_MAX_COLUMNS_FOR_ONE_THREAD = 2560
# To round one value takes about as long as this many multiplications take in calibration. A batch
# takes at least as long as the second number of them, however small it is.
_MULTIPLICATIONS_TO_ROUND, _LEAST_WORK = 4000, 1e8
_SECONDS_WORTH_A_FORECAST = 10
# Stands for a loss that overflowed, since the allocation must be able to subtract it.
_HUGE_LOSS = 1e12
# To measure the loss takes a second copy of the weights, which is not worth it for a larger model.
_MAX_MEASURED_VALUES = 1e8

AnyFitter = Fitter | GridFitter | CodedFitter


@dataclasses.dataclass(frozen=True)
class Solution:
    """A compressed model, before it is wrapped.

    Attributes:
        allocation: The candidate that each weight got.
        contents: The codebooks, and the new values of the vectors that were tuned.
        loss: As tuning measured it, or else as it was estimated.
    """

    allocation: Allocation
    contents: tuning.Contents
    loss: float
    is_measured: bool


class Solver:
    """Measures a model once, and can then solve for any allocation. It never changes the model.

    Attributes:
        candidates: For each weight, the ways to store it that the user's arguments allow.
        fixed_bytes: The part of the file that no allocation changes.
        float_bytes: What the weights that are not eligible take.
        value_count: How many values those weights have.
    """

    def __init__(
        self,
        selection: Selection,
        sizes: Sizes | RuntimeSizes,
        runner: Runner | None,
        objective: Objective | None,
        folder: WorkFolder | None = None,
    ) -> None:
        self._selection, self._runner = selection, runner
        self._objective, self._request = objective, selection.request
        self._announce = terminal.announcer(verbose := self._request.show)
        self._kind = objective.kind if objective else None
        weights = selection.eligible
        self.fixed_bytes = sizes.fixed
        self.float_bytes = sum(map(sizes.of_floats, selection.others))
        self.value_count = sum(weight.size for weight in weights)

        self._folder, self._curvatures = folder, Curvatures(folder)
        if runner is None or objective is None:
            self._curvatures.assume(weights)
        else:
            self._announce(f"Tracing {runner.model.name}")
            self._curvatures.measure(runner, weights, objective, verbose, self._forecast)
        multiplications = self._curvatures.multiplications

        self.candidates: dict[str, list[Candidate]] = {}
        # The record describes the usual candidates, whatever the user's arguments allow.
        self._usual_candidates: dict[str, list[Candidate]] = {}
        self._sensitivities: dict[str, float] = {}
        self._fitters: dict[str, AnyFitter] = {}
        self._smoothings: dict[str, float] = {}
        self._specs: dict[tuple[str, Choice], _codebooks.Spec] = {}
        self._last_fitted: dict[str, tuple[Choice, Codebook]] = {}
        self._weights = {weight.key: weight for weight in weights}
        self._to_fit, self._shortfalls = dict(self._weights), dict[str, str]()
        work = [weight.size for weight in weights]
        for weight in terminal.track("Measuring weight", weights, show=verbose, work=work):
            with _blas_threads(weight):
                self._prepare(weight, sizes)
        self._all_candidates = self.candidates
        # A generator's step takes as long as it takes to read the weights, with blocks or without.
        if not (runner and runner.is_language_model):
            self._all_candidates = without_slow_blocks(
                self.candidates, multiplications, self.value_count
            )
        floats = {w.key: self._usual_candidates[w.key][-1] for w in selection.by_bits_alone}
        self.candidates = without_larger_than(floats, self._all_candidates)

    def solve(self, allocation: Allocation) -> Solution:
        return self.tune(self.fit(allocation))

    def fit(self, allocation: Allocation) -> Solution:
        """Makes the codebooks."""
        contents: tuning.Contents = {
            self._weights[key]: self._to_fit[key].values() for key in self._selection.sparsities
        }
        chosen = [(key, each.choice) for key, each in allocation.items() if each.choice]
        work = [self._weights[key].size for key, _ in chosen]
        for key, choice in terminal.track(
            "Clustering weight", chosen, show=self._request.show, work=work
        ):
            # The allocations that a search tries have many choices in common.
            if key not in self._last_fitted or self._last_fitted[key][0] != choice:
                with _blas_threads(self._weights[key]):
                    self._last_fitted[key] = choice, self._codebook(self._weights[key], choice)
            contents[self._weights[key]] = self._last_fitted[key][1]
        return Solution(allocation, contents, total_loss(allocation), is_measured=False)

    def tune(self, solution: Solution) -> Solution:
        """With calibration data, measures what `fit` gave, and tunes it."""
        runner, objective, contents = self._runner, self._objective, solution.contents
        if not (runner and objective and objective.mean_squares and contents):
            return solution
        steps = self._tuning_steps(sum(self._curvatures.multiplications.values()))
        if not steps and self.value_count > _MAX_MEASURED_VALUES:
            return solution
        contents = contents | {weight: weight.values() for weight in self._selection.tunable}
        self._announce("Measuring the compressed model")
        may_stop = self._request.tuning_steps is None
        choices = [(self._key(self._weights[k]), c.choice) for k, c in solution.allocation.items()]
        place = (self._folder, ("tuning", steps, choices)) if self._folder else None
        contents, loss = tuning.tune(
            runner, contents, objective, steps, self._request.show, may_stop, place
        )
        return Solution(solution.allocation, contents, loss, is_measured=True)

    def output_error(self, solution: Solution) -> float:
        """The relative error of the outputs, on the fitted or the held-out batches: the worse."""
        assert self._runner is not None
        values = {w: tf.constant(_codebooks.dense(c)) for w, c in solution.contents.items()}
        fitted, held_out = _objective.RelativeError(), _objective.RelativeError()
        both = zip(self._runner.in_sequence({}), self._runner.in_sequence(values), strict=True)
        for i, (expected, actual) in enumerate(both):
            (held_out if i in self._runner.held_out else fitted).add(expected, actual)
        return max(fitted.result(), held_out.result())

    def record(self, solution: Solution) -> dict[str, Any]:
        """What was chosen and measured, to keep with the model."""
        entries = {
            key: _record.for_weight(candidate.choice, self._sensitivities[key])
            for key, candidate in solution.allocation.items()
        }
        for weight, content in solution.contents.items():
            if isinstance(content, Codebook):
                original = weight.values()
                entries[weight.key] |= _report.weight_statistics(original, content, has_latent=True)
        size = self.fixed_bytes + total_bytes(solution.allocation)
        error = _objective.reported_error(self._kind, solution.loss)
        summary = _record.for_model(self._kind, self._curve(), size, error)
        if self._request.target:
            summary["runtime"] = self._request.target.name
        if self._objective and not solution.is_measured:
            summary["is_estimate"] = True
        return {"summary": summary, "weights": entries, "notes": self._notes(solution)}

    def _tuning_steps(self, multiplications: float) -> int:
        assert self._runner is not None
        has_grids = bool(self._request.target and self._request.target.has_grids)
        # On photographs the time is better spent in calibration, on more variations of them.
        is_long = has_grids and not self._runner.can_vary
        default = tuning.default_steps(multiplications, len(self._runner.fitted), is_long)
        return default if self._request.tuning_steps is None else self._request.tuning_steps

    def _forecast(self, seconds: float, batches_left: int, multiplications: float) -> None:
        """Says how long all the steps will take, from the time of one batch of calibration."""
        rounding = _MULTIPLICATIONS_TO_ROUND * self.value_count / max(multiplications, _LEAST_WORK)
        least = seconds * (batches_left + rounding)
        most = least + seconds * self._tuning_steps(multiplications)
        if most > _SECONDS_WORTH_A_FORECAST:
            amounts = dict.fromkeys(map(terminal.readable_time, (least, most)))
            text = f"One pass through all the steps takes about {' to '.join(amounts)}"
            terminal.announcer(self._request.show, is_slow=True)(text)

    def _notes(self, solution: Solution) -> dict[str, str]:
        """Why a weight stayed float, or did not get the whole method."""
        notes = {}
        for key, chosen in solution.allocation.items():
            others = [each for each in self._all_candidates[key] if each.choice]
            if chosen.choice:
                notes[key] = self._shortfalls[key]
            elif key in self._selection.sparsities:
                continue
            elif not others:
                notes[key] = "kept as it is by compress: the plan says so"
            elif chosen.bytes <= min(each.bytes for each in others):
                notes[key] = "kept as it is by compress: so small that the file would not gain"
            else:
                notes[key] = "kept as it is by compress: too sensitive for the bytes it would save"
        return {key: note for key, note in notes.items() if note}

    def _prepare(self, weight: Weight, sizes: Sizes | RuntimeSizes) -> None:
        """Makes the weight's fitter, for a pruned copy of it if it is to be pruned."""
        curvature, loss = self._curvatures.take(weight), 0.0
        self._shortfalls[weight.key] = curvature.shortfall
        if sparsity := self._selection.sparsities.get(weight.key):
            values, loss = pruning.prune(weight, curvature, sparsity)
            variable = keras.Variable(
                values, dtype=weight.variable.dtype, name=weight.variable.name
            )
            variable.constraint = weight.variable.constraint
            self._to_fit[weight.key] = dataclasses.replace(weight, variable=variable)
        fitter = self._fitter(weight.key, curvature)
        if not self._folder:  # With one, its large factors are made again when they are needed.
            self._fitters[weight.key] = fitter
        self._list_candidates(weight, fitter, sizes, loss)

    def _codebook(self, weight: Weight, choice: Choice) -> Codebook:
        if not self._folder:
            return self._fitters[weight.key].fit(choice)
        if (key := (self._key(weight), choice)) in self._folder:
            return Codebook.from_arrays(self._specs[weight.key, choice], self._folder[key])
        fitter = self._fitter(weight.key, self._curvatures.take(weight))
        self._folder[key] = (codebook := fitter.fit(choice)).arrays
        return codebook

    def _fitter(self, key: str, curvature: calibration.Curvature) -> AnyFitter:
        weight, target = self._to_fit[key], self._request.target
        curvature = dataclasses.replace(curvature, keeps_zeros=key in self._selection.with_zeros)
        if self._selection.is_coded(weight):
            return CodedFitter(weight, curvature)
        if not (target and target.has_grids):
            return Fitter(weight, curvature, one_table=bool(target))
        fitter = GridFitter(weight, curvature, target)
        if curvature.is_of_language:
            self._smoothings[key] = fitter.smooth(curvature, self._smoothings.get(key))
        return fitter

    def _key(self, weight: Weight) -> tuple[Any, ...]:
        """All that a weight's codebook depends on, besides the model, the data and the choice."""
        key, selection = weight.key, self._selection
        zeros = selection.sparsities.get(key), key in selection.with_zeros
        return key, self._request.target and self._request.target.name, *zeros

    def _list_candidates(
        self, weight: Weight, fitter: AnyFitter, sizes: Sizes | RuntimeSizes, least: float
    ) -> None:
        """`least` is what pruning has lost, whatever the choice."""
        key, target = weight.key, self._request.target
        usual = self._selection.choices_of(target, weight) if target else _usual_choices(weight)
        if isinstance(fitter, CodedFitter):
            usual = [Choice(bits, "coded") for bits in _CODED_BITS]
        # In a runtime, a kernel in floats would be slow, and 8 bits lose next to nothing.
        allowed: list[Choice | None] = [*usual] if target else [*usual, None]
        if key in self._selection.settled:
            allowed = self._selection.allowed_choices(weight)
        if isinstance(fitter, Fitter) and weight.size > _SMALL_SIZE:
            # Each takes long to try, and for the record the kinds that usually win are enough.
            usual = [c for c in usual if c.granularity in ("group", "mixed")] or usual
        losses = fitter.estimate_losses(list(dict.fromkeys(filter(None, [*usual, *allowed]))))
        by_choice: dict[Choice | None, Candidate] = {
            None: Candidate(None, sizes.of_floats(weight), least)
        }
        for choice, loss in losses.items():
            self._specs[key, choice] = fitter.spec(choice)
            size = sizes.of(weight, choice, self._specs[key, choice])
            by_choice[choice] = Candidate(
                choice, size, least + loss if math.isfinite(loss) else _HUGE_LOSS
            )
        self.candidates[key] = [by_choice[choice] for choice in allowed]
        self._usual_candidates[key] = [by_choice[choice] for choice in (*usual, None)]
        best = min(losses[choice] for choice in usual if choice.bits == _SENSITIVITY_BITS)
        self._sensitivities[key] = _objective.reported_error(self._kind, least + best)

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


def _blas_threads(weight: Weight) -> Any:
    """Idle BLAS threads spin between the small products of rounding, and gain no time."""
    is_small = matrix_shape(weight)[1] <= _MAX_COLUMNS_FOR_ONE_THREAD
    return _thread_pools().limit(limits=1 if is_small else None, user_api="blas")


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()


def _usual_choices(weight: Weight) -> list[Choice]:
    """The choices that are considered for a weight, unless the user settles it."""
    channels, columns = matrix_shape(weight)
    widths = range(1, MAX_BITS + 1)
    choices = [Choice(bits, "tensor") for bits in widths]
    if channels > 1:
        choices += [
            Choice(b, "channel") for b in widths if _MIN_VALUES_PER_CENTROID * 2**b <= columns
        ]
        if _stacking.can_be_grouped(weight):
            choices += [Choice(bits, "group") for bits in widths]
            choices += [Choice(bits, "mixed") for bits in _MIXED_BITS]
    return choices
