"""One run of `compress`: the measurements, and the steps that need them."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model, clustering, export
from weightbook._codebooks import Codebook
from weightbook.compression import _allocation, _calibration, _objective, _running, _sizes, _tuning
from weightbook.compression._allocation import Option, Selection
from weightbook.compression._fitting import Fitter
from weightbook.compression._objective import Objective
from weightbook.compression._plan import MAX_BITS, Choice
from weightbook.compression._progress import Progress
from weightbook.compression._scope import Scope

_SENSITIVITY_BITS = 4


@dataclasses.dataclass(frozen=True)
class Result:
    selection: Selection
    contents: _tuning.Contents
    loss: float | None


class Job:
    """Measures a model. It leaves the model as it is until `finish`.

    Attributes:
        fixed_bytes: The part of the packed file that no choice changes.
        menus: For each weight, the options that `scope` allows.
    """

    def __init__(
        self,
        model: keras.Model,
        scope: Scope,
        sizes: _sizes.Sizes,
        batches: list[Any],
        objective: Objective | None,
        tuning_steps: int | None,
        progress: Progress,
    ) -> None:
        self._model, self._scope, self._batches = model, scope, batches
        self._objective, self._progress = objective, progress
        self._kind = objective.kind if objective else None
        self._sizes, self.fixed_bytes = sizes, sizes.fixed
        weights = scope.candidates
        if objective is None:
            curvatures = {w.key: _calibration.assumed(w, 1 / len(weights)) for w in weights}
        else:
            curvatures, work = _calibration.calibrate(model, weights, batches, objective, progress)
            default = _tuning.default_steps(work, len(batches))
            self._steps = default if tuning_steps is None else tuning_steps

        self._fitters: dict[str, Fitter] = {}
        self._sensitivities: dict[str, float] = {}
        self._fitted: dict[str, tuple[Choice, Codebook]] = {}
        self._all: dict[str, list[Option]] = {}
        self.menus: dict[str, list[Option]] = {}
        for weight in progress.through("Measuring weight", weights):
            self._measure(Fitter(weight, curvatures.pop(weight.key)))

    def realise(self, selection: Selection) -> Result:
        """Fits and tunes the codebooks."""
        contents: _tuning.Contents = {}
        chosen = [(key, option.choice) for key, option in selection.items() if option.choice]
        for key, choice in self._progress.through("Clustering weight", chosen):
            if key not in self._fitted or self._fitted[key][0] != choice:
                self._fitted[key] = choice, self._fitters[key].fit(choice)
            contents[self._fitters[key].weight] = self._fitted[key][1]
        if self._objective is None or not contents:
            return Result(selection, contents, None if contents else 0.0)
        contents |= {weight: _model.values_of(weight.variable) for weight in self._scope.vectors}
        arguments = self._batches, self._objective, self._steps, self._progress
        return Result(selection, *_tuning.tune(self._model, contents, *arguments))

    def errors(self, result: Result, *sets: list[Any]) -> list[float]:
        """The relative error of the outputs, on each set of batches."""
        values = {weight: tf.constant(_codebooks.dense(c)) for weight, c in result.contents.items()}
        run = _model.traced(
            lambda x: [_running.outputs(self._model, x, each) for each in ({}, values)],
            [x for batches in sets for x in batches],
        )
        errors = [_objective.RelativeError() for _ in sets]
        for error, batches in zip(errors, sets, strict=True):
            for x in batches:
                error.add(*run(x))
        return [error.result() for error in errors]

    def finish(self, result: Result) -> Any:
        """Wraps the model, and gives it the codebooks."""
        books = {w.key: c for w, c in result.contents.items() if isinstance(c, Codebook)}
        notes = {}
        for key, option in result.selection.items():
            notes[key] = _sizes.notes(option.choice, self._sensitivities[key])
            if key in books:
                original = _model.values_of(self._fitters[key].weight.variable)
                notes[key] |= export.statistics(original, books[key], has_latent=True)
        summary = self._summary(result)
        self._fitters.clear()

        plan: dict[str, Any] = self._scope.reasons | {
            key: _sizes.settings(books[key]) if key in books else "kept as it is by compress"
            for key in result.selection
        }
        model = self._model
        clustered = clustering.wrap_with_settings(model, plan)
        for weight, content in result.contents.items():
            clustering.assign_weight(weight.variable, content)
        clustering.set_record(clustered, {"summary": summary, "weights": notes})
        return clustered

    def _measure(self, fitter: Fitter) -> None:
        weight, wanted = fitter.weight, self._scope.wanted
        usual = _usual_choices(fitter)
        allowed = self._scope.choices(weight) if weight.key in wanted else [*usual, None]
        choices = list(dict.fromkeys(filter(None, [*usual, *allowed])))
        losses = dict(zip(choices, fitter.losses(choices), strict=True))
        typical = min(losses[c] for c in usual if c.bits == _SENSITIVITY_BITS)
        self._sensitivities[weight.key] = _objective.shown(self._kind, typical)

        options: dict[Choice | None, Option] = {
            None: Option(None, self._sizes.of_floats(weight), 0)
        }
        for choice, loss in losses.items():
            size = self._sizes.of(weight, choice, fitter.outline(choice))
            options[choice] = Option(choice, size, loss if math.isfinite(loss) else 1e12)
        self._fitters[weight.key] = fitter
        self._all[weight.key] = [options[choice] for choice in (*usual, None)]
        self.menus[weight.key] = [options[choice] for choice in allowed]

    def _summary(self, result: Result) -> dict[str, Any]:
        """The estimated error at other sizes, and the measured one at this size."""
        frontier = _allocation.Frontier(self._all)
        sizes = np.add(frontier.sizes, self.fixed_bytes)
        values = sum(math.prod(w.variable.shape) for w in self._scope.candidates)
        marks = np.linspace(
            sizes[0], min(sizes[-1], sizes[0] + values * 7 / 8), _sizes.CURVE_POINTS
        )
        positions = np.unique(np.searchsorted(sizes, marks, "right") - 1)
        curve = [
            [int(sizes[i]), _objective.shown(self._kind, frontier.losses[i])] for i in positions
        ]
        loss = _allocation.loss(result.selection) if result.loss is None else result.loss
        size = self.fixed_bytes + _allocation.size(result.selection)
        return _sizes.summary(self._kind, curve, size, _objective.shown(self._kind, loss))


def _usual_choices(fitter: Fitter) -> list[Choice]:
    widths = range(1, MAX_BITS + 1)
    choices = [Choice(bits, "tensor") for bits in widths]
    if fitter.channels > 1:
        choices += [Choice(bits, "channel") for bits in widths if 8 * 2**bits <= fitter.columns]
        if fitter.can_be_grouped:
            choices += [Choice(bits, "group") for bits in widths]
            choices += [Choice(eighths / 8, "mixed") for eighths in range(9, 8 * MAX_BITS - 7)]
    return choices
