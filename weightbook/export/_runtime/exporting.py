"""The steps of an export: trace, convert, calibrate, write and check."""

import dataclasses
import os
from collections.abc import Mapping

import keras

from weightbook import _codebooks, _isolated, _model, _stacking
from weightbook._base import files, terminal
from weightbook._codebooks import Codebook
from weightbook._isolated import Arrays
from weightbook.export._lowering import program as lowering
from weightbook.export._lowering.program import Program
from weightbook.export._runtime import faults
from weightbook.export._runtime.checking import Checker, Outcome
from weightbook.export._runtime.exported_model import ExportedModel
from weightbook.export._runtime.files import RunningFile
from weightbook.export._runtime.job import Job, Recipe
from weightbook.export._runtime.report import Report, WeightReport
from weightbook.export._runtime.target import NotConverted, Target

# Both formats count their bytes in an int32.
_MAX_FILE_BYTES = 2**31 - 1
# Calibration sends so many examples to the runtime at a time.
_CALIBRATION_STEP = 16


class TooLarge(ValueError):
    """The file's format cannot hold so many bytes."""


class Export:
    """Writes one file. `path` must be in a folder of its own, which gets scratch files too.

    Attributes:
        exported: What is exported. Its batch size becomes 1 if no open one converts.
    """

    def __init__(
        self,
        target: Target,
        recipe: Recipe,
        exported: ExportedModel,
        examples: Mapping[str, list[Arrays]],
        path: str,
        show: terminal.Show = False,
    ) -> None:
        self._target, self._recipe, self._examples, self._path = target, recipe, examples, path
        self._show, self._announce = show, terminal.announcer(show)
        self._books = {w.key: c for w, c in exported.contents.items() if isinstance(c, Codebook)}
        self._check_size(exported.model)
        if recipe.encoding == "dense":
            dense = {weight: _codebooks.dense(each) for weight, each in exported.contents.items()}
            exported = dataclasses.replace(exported, contents=dense)
        self.exported = exported.with_sizes(examples) if target.has_fixed_sizes else exported

    def run(self, check: bool, may_fix_batch: bool = True) -> Report:
        with _isolated.Child(self._target.converter) as converter:
            converter.start()  # The child imports TensorFlow while the model is being traced.
            program = self._convert(converter, may_fix_batch)
        job = Job(self._target, self._recipe, program, self._path)
        if self._recipe.calibrates:
            job = dataclasses.replace(job, ranges=self._calibrate(job))
        self._announce("Writing the weights")
        job.write()
        if not check:
            return self._report(job, Outcome())
        random = {name for name, ports in program.ports.items() if ports.is_random}
        checker, outcomes = Checker(self.exported, self._examples, random), []
        for runner in self._target.runners:
            self._announce(f"Checking the file in {runner.NAME}")
            job, outcome = faults.settle(job, checker, runner, self._announce)
            outcomes.append(outcome)
        return self._report(job, outcomes[0])

    def _check_size(self, model: keras.Layer) -> None:
        per_value = {"dense": 4, "int8": 1}.get(self._recipe.encoding)

        def size_of(weight: _model.Weight) -> int:
            if not (book := self._books.get(weight.key)):
                return weight.values().nbytes
            return per_value * weight.size if per_value else book.nbytes

        if (size := sum(map(size_of, _model.weights(model)))) > _MAX_FILE_BYTES:
            raise TooLarge(
                f"The weights of {model.name} take {size / 1e9:.1f} GB in a file for "
                f"{self._target.title}, whose limit is 2 GB. Use fewer bits, export the model in "
                "parts, or use save_packed."
            )

    def _convert(self, converter: _isolated.Child, may_fix_batch: bool) -> Program:
        target, folder = self._target, os.path.join(os.path.dirname(self._path), "saved")
        if target.has_fixed_sizes:
            self._check_sizes_are_fixed()
        self._announce(f"Tracing {self.exported.model.name}")
        program = lowering.lower(self.exported, target.preferences(self._recipe), folder)
        self._announce(f"Converting its graph for {target.title}")
        try:
            target.convert(converter, program)
        except NotConverted as error:
            single = self.exported.with_sizes({})
            if error.missing or not may_fix_batch or single.signatures == self.exported.signatures:
                raise ValueError(self._why_not_converted(program, error)) from None
            self.exported = single
            return self._convert(converter, may_fix_batch=False)
        return program

    def _check_sizes_are_fixed(self) -> None:
        for spec in keras.tree.flatten(self.exported.signatures):
            if not spec.shape.is_fully_defined():
                raise ValueError(
                    f"{self._target.title} needs fixed sizes, and {spec.name} has the shape "
                    f"{spec.shape}. Pass input_signature, or calibration_data of the sizes to take."
                )

    def _why_not_converted(self, program: Program, error: NotConverted) -> str:
        start = f"{self.exported.model.name} cannot be converted for {self._target.title}"
        if not error.missing:
            place = program.places.of_converted(str(error))
            return (
                f"{start}{f', in {place}' if place else ''}: {error}. Pass an input_signature with "
                "fixed sizes, or export with save_saved_model."
            )
        named = (
            f"{op} (in {program.places.of_converted(name) or name})"
            for op, name in sorted(error.missing.items())
        )
        return (
            f"{start}, which has no {' or '.join(named)}. Leave that layer out of the model and do "
            "its work in your program, build it from other ops, or export with save_saved_model."
        )

    def _calibrate(self, job: Job) -> dict[str, tuple[float, float]]:
        exposed, ranges = job.write_exposed(), dict[str, tuple[float, float]]()
        try:
            for name, examples in self._examples.items():
                steps = range(0, len(examples), _CALIBRATION_STEP)
                with RunningFile(self._target.exposing_runner, exposed, name) as file:
                    for start in terminal.track("Measuring ranges", steps, show=self._show):
                        ranges |= file.extremes(examples[start : start + _CALIBRATION_STEP])
        except _isolated.ChildError as error:
            raise ValueError(
                f"{self.exported.model.name} does not run on calibration_data in "
                f"{self._target.title}: {error}"
            ) from None
        return ranges

    def _report(self, job: Job, outcome: Outcome) -> Report:
        weights, constant = {}, {weight.key for weight in self.exported.contents}
        for weight in _model.weights(self.exported.model):
            bits = 8 * weight.values().itemsize
            if weight.key in job.program.unread:
                state = WeightReport("unused", 0)
            elif weight.key in constant:
                why = _stacking.classify(weight)[1] or "the graph computes another weight from it"
                state = WeightReport("constant", bits, why)
            else:
                state = WeightReport("variable", bits, "a call may change it")
            weights[weight.key] = job.weights.get(weight.key, state)
        in_floats = (key for key in self._books if weights[key].state in ("decoded", "float"))
        return Report(
            runtime=self._target.title,
            file_bytes=files.size_of(self._path),
            error=outcome.error.share if outcome.error else None,
            slow={key: weights[key].reason for key in in_floats},
            arena_bytes=outcome.arena_bytes,
            weights=weights,
            float_layers=job.float_layers,
            oldest_version=job.oldest_version,
            not_on_gpu=job.not_on_gpu,
        )
