"""Runs a file that is about to be written, and compares it with its model."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Mapping, Set

from weightbook import _isolated
from weightbook._base import flags
from weightbook._isolated import Arrays, Runner
from weightbook.export._runtime import blame, errors, samples
from weightbook.export._runtime.errors import Error
from weightbook.export._runtime.exported_model import ExportedModel
from weightbook.export._runtime.files import RunningFile, pair_outputs
from weightbook.quantization._activations.ranges import ranges_times

# In floats, only the order of the sums and the approximations of functions such as tanh differ.
FLOAT_LIMIT = 0.005
# In a deep quantized model, one value that is rounded the other way changes how the later ones are.
# Ranges that are a little wider show how much that does, and a right file may differ by as much.
_WIDER, _NOISE_MARGIN, _MAX_NOISE = 1.01, 1.5, 0.5
# A check takes no more batches once it has this many output values.
_ENOUGH_VALUES = 2**22


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a file did.

    Attributes:
        error: That of its worst output or part. It is None if they were not compared.
        endpoint, output: Where that is.
        failure: Why the file did not run, if it did not.
        arena_bytes: The memory that LiteRT Micro needs for it.
    """

    error: Error | None = None
    endpoint: str = ""
    output: str = ""
    failure: str | None = None
    arena_bytes: int | None = None

    @property
    def level(self) -> float:
        return self.error.level if self.error else 0

    def __str__(self) -> str:
        if self.failure or not self.error:
            return f"does not run: {self.failure}"
        return f"differs from the model by {self.error.share:.1%} in {self.error.where}"


class Checker:
    """Knows what the model gives for some inputs.

    Attributes:
        noise: The error that the model's own rounding explains.
    """

    def __init__(
        self, exported: ExportedModel, examples: Mapping[str, list[Arrays]], random: Set[str]
    ) -> None:
        """`random` are the endpoints that draw random numbers."""
        self.exported, self._random, self.noise = exported, random, 0.0
        self._batches: dict[str, list[Arrays]] = {}
        self._expected: dict[str, list[Arrays]] = {}
        for name in exported.endpoints:
            self._prepare(name, examples.get(name))

    def run(self, runner: type[Runner], path: str) -> Outcome:
        outcomes = (self._run(runner, path, name) for name in self._batches)
        return max(outcomes, key=lambda outcome: outcome.level)

    def first_wrong_op(self, runner: type[Runner], exposed: str, outcome: Outcome) -> str | None:
        """`exposed` is the path of a file that has all its tensors as outputs."""
        name, batch = outcome.endpoint, self._batches[outcome.endpoint][-1]
        endpoint = self.exported.endpoints[name]
        with contextlib.suppress(_isolated.ChildError), RunningFile(runner, exposed, name) as file:
            found = file.profiles(batch)
            with self.exported.running():
                return blame.first_wrong_op(endpoint, batch, outcome.output, found)
        return None

    def _prepare(self, name: str, examples: list[Arrays] | None) -> None:
        exported, endpoint = self.exported, self.exported.endpoints[name]
        if examples:
            batches = samples.from_data(endpoint, examples)
        elif not (batches := samples.made_up(exported, endpoint)):
            raise ValueError(
                f"The file cannot be checked, as {exported.model.name} runs on no made-up inputs. "
                "Pass calibration_data, or check=False."
            )
        expected: list[Arrays] = []
        with exported.running():  # A stateful model starts where the file does.
            for batch in batches:
                expected.append(endpoint.outputs(batch))
                if sum(y.size for each in expected for y in each.values()) > _ENOUGH_VALUES:
                    break
        self._batches[name], self._expected[name] = batches[: len(expected)], expected
        if exported.rounds_activations:
            with exported.running(), flags.portable(), ranges_times(_WIDER):
                others = list(map(endpoint.outputs, self._batches[name]))
            noise = _NOISE_MARGIN * self._compare(name, others).level
            self.noise = max(self.noise, min(noise, _MAX_NOISE))

    def _run(self, runner: type[Runner], path: str, name: str) -> Outcome:
        try:
            with RunningFile(runner, path, name) as file:
                actual = list(map(file.run, self._batches[name][: runner.MAX_CHECKED_BATCHES]))
                arena_bytes = file.arena_bytes()
        except _isolated.ChildError as error:
            log = "" if isinstance(error, _isolated.Crash) else error.log
            cause = " ".join(f"{error} {log}".split())
            return Outcome(Error(math.inf), name, failure=cause[:500].rstrip("."))
        outcome = self._compare(name, actual)
        if outcome.level > FLOAT_LIMIT and name in self._random:
            warnings.warn(
                f"The file runs, but {self.exported.model.name} draws random numbers, so their "
                "outputs cannot be compared.",
                stacklevel=3,
            )
            outcome = Outcome()
        return dataclasses.replace(outcome, arena_bytes=arena_bytes)

    def _compare(self, name: str, actual: list[Arrays]) -> Outcome:
        expected, outcomes = self._expected[name][: len(actual)], []
        pairs = pair_outputs(self.exported.endpoints[name].model, expected[0], actual[0])
        for ours, theirs in pairs.items():
            label = f"{name}'s {ours}" if len(self.exported.endpoints) > 1 else ours
            error = errors.worst(label, [y[ours] for y in expected], [y[theirs] for y in actual])
            outcomes.append(Outcome(error, name, ours))
        return max(outcomes, key=lambda outcome: outcome.level)
