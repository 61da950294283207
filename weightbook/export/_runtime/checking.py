"""Runs a file that is about to be written, and compares it with its model."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from weightbook import _isolated, quantization
from weightbook._isolated import Arrays
from weightbook.export import _serving
from weightbook.export._runtime import blame, samples
from weightbook.export._runtime.files import RunningFile, pair_outputs
from weightbook.export._runtime.source import Source

# The error that an encoding explains. In floats, only the order of the sums and the approximations
# of functions such as tanh differ. Rounding every activation to 8 bits costs a few percent.
FLOAT_LIMIT, INTEGER_LIMIT = 0.005, 0.1
# In a deep quantized model, one value that is rounded the other way changes how the later ones are.
# Ranges that are a little wider show how much that does, and a right file may differ by as much.
_WIDER, _NOISE_MARGIN, _MAX_NOISE = 1.01, 1.5, 0.5
# A check takes no more batches once it has this many output values.
_ENOUGH_VALUES = 2**22
# Outputs beyond this stand for infinity, as masked logits do. They would drown all others.
_HUGE = 1e8
# See `relative_error`. Without this floor, nearly constant outputs would fail by rounding alone.
_MIN_SPREAD = 0.1
_RANDOM_OPS = "Random", "Multinomial", "TruncatedNormal"


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a file did.

    Attributes:
        error: That of its worst output. It is None if it could not be compared.
        output: The name of that output.
        failure: Why the file did not run, if it did not.
        arena_bytes: The memory that LiteRT Micro needs for it.
        noise: The error that the model's own rounding explains.
    """

    error: float | None = None
    output: str = ""
    failure: str | None = None
    arena_bytes: int | None = None
    noise: float = 0

    def passes(self, limit: float) -> bool:
        return self.error is None or self.error <= max(limit, self.noise)

    def __str__(self) -> str:
        if self.failure:
            return f"does not run: {self.failure}"
        return f"differs from the model by {self.error:.1%} in {self.output}"


class Checker:
    """Knows what the model gives for some inputs. Without any, it lets every file pass."""

    def __init__(self, source: Source, examples: list[Arrays] | None, is_on: bool) -> None:
        self._source = source
        self._batches: list[Arrays] = []
        self._expected: list[Arrays] = []
        if not is_on:
            return
        with source.running():
            batches = samples.from_data(source, examples) if examples else samples.made_up(source)
        if batches is None:
            warnings.warn(
                f"The file is not checked, as {source.model.name} runs on no made-up inputs. Pass "
                "calibration_data.",
                stacklevel=3,
            )
            return
        with source.running():  # Again, so that a stateful model starts where the file does.
            for batch in batches:
                self._batches.append(batch)
                self._expected.append(source.outputs(batch))
                if sum(y.size for each in self._expected for y in each.values()) > _ENOUGH_VALUES:
                    break

    def run(self, runner: type[_isolated.Runner], path: str) -> Outcome:
        if not self._batches:
            return Outcome()
        try:
            with RunningFile(runner, path) as file:
                actual, arena_bytes = list(map(file.run, self._batches)), file.arena_bytes()
        except _isolated.ChildError as error:
            log = "" if isinstance(error, _isolated.Crash) else error.log
            cause = " ".join(f"{error} {log}".split())
            return Outcome(math.inf, failure=cause[:500].rstrip("."))
        names = pair_outputs(self._source.model, self._expected[0], actual[0])
        errors = {
            ours: relative_error([y[ours] for y in self._expected], [y[theirs] for y in actual])
            for ours, theirs in names.items()
        }
        worst = max(errors, key=errors.__getitem__)
        if errors[worst] > FLOAT_LIMIT and self._is_random():
            warnings.warn(
                f"The file runs, but {self._source.model.name} draws random numbers, so their "
                "outputs cannot be compared.",
                stacklevel=3,
            )
            return Outcome(arena_bytes=arena_bytes)
        noise = self._rounding_noise(worst) if errors[worst] > INTEGER_LIMIT else 0
        return Outcome(errors[worst], worst, None, arena_bytes, noise)

    def refusal(self, runner: type[_isolated.Runner], path: str, outcome: Outcome) -> ValueError:
        """The error for a file that computes in floats, and is wrong nonetheless."""
        cause = f"In {runner.NAME}, the file for {self._source.model.name} {outcome}"
        if not outcome.failure:
            # One batch is enough to find the op, and the later ones are the larger.
            batch = self._batches[-1]
            try:
                with RunningFile(runner, path) as file:
                    found = file.fingerprints(batch)
                op = blame.first_wrong_op(self._source, batch, outcome.output, found)
                cause += f", from {op} on"
            except _isolated.ChildError as error:
                cause += f". The search for the op that is wrong failed: {error}"
        return ValueError(
            f"{cause}. Nothing was written. Build that part from other ops, try an input_signature "
            "with fixed sizes, or pass check=False to get the file as it is."
        )

    def _rounding_noise(self, output: str) -> float:
        if not self._source.rounds_activations:
            return 0
        with self._source.running(), quantization.ranges_times(_WIDER):
            others = [self._source.outputs(batch)[output] for batch in self._batches]
        error = relative_error([y[output] for y in self._expected], others)
        return min(_NOISE_MARGIN * error, _MAX_NOISE)

    def _is_random(self) -> bool:
        with self._source.running():
            call = tf.function(self._source.call, autograph=False)
            ops = _serving.op_types(call.get_concrete_function(self._source.specs))
        return any(word in op for op in ops for word in _RANDOM_OPS)


def relative_error(expected: list[np.ndarray], actual: list[np.ndarray]) -> float:
    """The RMS difference over the RMS, of one output in several batches.

    Logits can share an offset that is far larger than the differences between them, which are
    what counts. So the same is measured with the mean of the last axis taken out, and the worse
    of the two is the error. For anything but floats, it is the share of values that differ.
    """
    if [y.shape for y in expected] != [y.shape for y in actual]:
        return math.inf
    if expected[0].dtype.kind != "f":
        pairs = zip(expected, actual, strict=True)
        differ = np.concatenate([np.ravel(a.astype(b.dtype) != b) for a, b in pairs])
        return float(differ.sum() / max(differ.size, 1))
    sums = np.zeros((2, 2))  # The squares of the values and of the differences; plain and centred.
    for a, b in zip(expected, actual, strict=True):
        is_usual = np.abs(a) < _HUGE
        if not np.allclose(a[~is_usual], b[~is_usual], INTEGER_LIMIT, equal_nan=True):
            return math.inf
        a, b = np.where(is_usual, a, 0), np.where(is_usual, b, 0)
        for i, values in enumerate([a, b - a]):
            has_classes = values.ndim > 1 and values.shape[-1] > 1
            centred = values - values.mean(-1, keepdims=True) if has_classes else values
            sums[i] += [np.square(each).sum(dtype=float) for each in (values, centred)]
    sizes = np.maximum(sums[0], _MIN_SPREAD**2 * sums[0, 0]) + np.finfo("float32").tiny
    return float(np.nan_to_num(np.sqrt(sums[1] / sizes).max(), nan=math.inf, posinf=math.inf))


def keep_in_floats(keys: Sequence[str], attempt: Callable[[set[str]], Outcome]) -> set[str]:
    """A few of these weights, whose products must be in floats for the file to pass.

    `attempt(some)` checks the file that has those in floats. It must pass with all of them, and
    is known to fail with none. Halves are tried, and only one that fails is divided further.
    """
    floats = set(keys)

    def try_halves(group: Sequence[str]) -> None:
        for half in group[: len(group) // 2], group[len(group) // 2 :]:
            if attempt(floats - set(half)).passes(INTEGER_LIMIT):
                floats.difference_update(half)
            elif len(half) > 1:
                try_halves(half)

    if len(keys) > 1:
        try_halves(keys)
    return floats
