"""Estimates how much the loss grows when a weight changes, from gradients on calibration data.

A weight is seen as a matrix `[channels, columns]`: a channel is one output of its layer, and a
column is one input. A change E to it costs about the sum over channels c of
`importance[c] * E[c] @ hessian @ E[c]`. This is a Kronecker-factored approximation of the loss's
Hessian. Both factors come from random gradients sent back from the model's final outputs, so
padding counts for nothing, and the costs of different weights can be compared.
"""

import dataclasses
import math
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from weightbook import _data
from weightbook._base import terminal
from weightbook._model import Weight
from weightbook.compression._measure.gradients import matrix_shape, measure_batch
from weightbook.compression._measure.sums import Sums
from weightbook.compression._objective import Objective
from weightbook.compression._running import Runner

# More passes with new random gradients lower the noise. A small model gets them, as many as fit
# into a number of multiplications that takes seconds on a CPU.
_MAX_EXTRA_PASSES, _EXTRA_MULTIPLICATIONS = 3, 1e11
# With fewer photographs than this, passes over variations of them are worth more time.
_ENOUGH_PHOTOGRAPHS, _MAX_VARIED_PASSES, _MULTIPLICATIONS_FOR_VARIED = 400, 8, 8e11
# Rounding fits the samples that it has seen. On new images the loss was up to this much higher.
_MAX_OVERFITTING = 4


@dataclasses.dataclass(frozen=True)
class Curvature:
    """The two factors of the cost of changing one weight.

    Attributes:
        importance: Of each channel. It adds up to about 1.
        blocks: The Hessian's diagonal blocks. Each is a positive definite matrix, or a vector if
            only its diagonal is known.
        is_measured: Whether it comes from data.
        shortfall: What the data could not tell about this weight, for the user to read.
        channel_covariance: Of the gradients at the channels, in any unit, if it was measured.
        keeps_zeros: Whether the weight is pruned, so that its zeros cannot change at any cost.
        is_of_language: Whether it is a language model's.
    """

    importance: np.ndarray
    blocks: list[np.ndarray]
    is_measured: bool = True
    shortfall: str = ""
    channel_covariance: np.ndarray | None = None
    keeps_zeros: bool = False
    is_of_language: bool = False


def uniform_curvature(weight: Weight, cost: float, shortfall: str = "") -> Curvature:
    """For a weight that was not measured: the loss is `cost` times its relative squared error."""
    channels, columns = matrix_shape(weight)
    diagonal = np.full(columns, cost * channels / _sum_of_squares(weight))
    return Curvature(np.full(channels, 1 / channels), [diagonal], False, shortfall)


def calibrate(
    runner: Runner,
    weights: list[Weight],
    objective: Objective,
    verbose: terminal.Show = False,
    forecast: Callable[[float, int, float], None] | None = None,
) -> tuple[dict[str, Curvature], dict[str, float]]:
    """Gives each weight's curvature, and about how many multiplications it takes for one batch.

    `forecast` is told the seconds of a batch, how many are left, and the multiplications of one.
    """
    measure = runner.by_batch(
        lambda x, seed: measure_batch(runner, weights, objective, x, seed),
        tf.TensorSpec([], "int32"),
        needs_graph=True,
    )
    batches = runner.calibrated
    sums: dict[str, list[Sums]] = {weight.key: [] for weight in weights}  # One for each use.
    shapes = {weight.key: matrix_shape(weight) for weight in weights}

    def add(batch: int, seed: int) -> None:
        with _data.explaining_bad_data(runner.model, "calibration_data"):
            measured = measure(batch, seed)
        for key, each_use in measured.items():
            sums[key] = sums[key] or [Sums(*shapes[key]) for _ in each_use]
            for total, terms in zip(sums[key], each_use, strict=True):
                total.add(**tf.nest.map_structure(np.asarray, terms))

    count = sum(_data.batch_length(runner.batches[i]) for i in batches)
    add(batches[0], 0)
    multiplications = {key: sum(use.multiplications for use in each) for key, each in sums.items()}
    cost = sum(multiplications.values()) * len(batches) + 1
    extra_passes = _extra_passes(runner, count, cost)
    rest = [runner.again(i, n) for n in range(1 + extra_passes) for i in batches][1:]
    start = time.monotonic()  # The first batch was no guide, as it traced the model.
    for seed, batch in enumerate(terminal.track("Calibrating on batch", rest, show=verbose), 1):
        add(batch, seed)
        if forecast and seed == 1:
            forecast(time.monotonic() - start, len(rest) - 1, sum(multiplications.values()))

    photographs = count if runner.can_vary else None
    curvatures, costs, causes = {}, [], {}
    for weight in weights:
        causes[weight.key] = _why_unmeasured(sums[weight.key])
        if curvature := _curvature(
            sums.pop(weight.key),
            len(batches),
            1 + extra_passes,
            photographs,
            runner.is_language_model,
        ):
            curvatures[weight.key] = curvature
            costs.append(_uniform_cost(weight, curvature))
    # A weight with no gradient may still matter: it may be rarely used.
    typical_cost = float(np.median(costs)) if costs else 1.0
    curvatures |= {
        w.key: uniform_curvature(w, typical_cost, f"fitted to its values alone: {causes[w.key]}")
        for w in weights
        if w.key not in curvatures
    }
    return curvatures, multiplications


def _extra_passes(runner: Runner, input_count: int, cost: float) -> int:
    """`cost` is the multiplications of one pass."""
    passes = min(_MAX_EXTRA_PASSES, _EXTRA_MULTIPLICATIONS // cost)
    if runner.can_vary:
        wanted = min(_ENOUGH_PHOTOGRAPHS // input_count, _MAX_VARIED_PASSES)
        passes = max(passes, min(wanted, _MULTIPLICATIONS_FOR_VARIED // cost))
    return int(passes)


def _curvature(
    sums: list[Sums], batch_count: int, passes: int, photographs: int | None, is_of_language: bool
) -> Curvature | None:
    """Combines the uses of a weight. It gives None if they have no finite gradient above zero."""
    sums = [use for use in sums if 0 < use.importance.sum() < np.inf]
    if not sums:
        return None
    hessians = [use.hessian() for use in sums]
    if len({tuple(map(len, hessian)) for hessian in hessians}) > 1:  # Their blocks do not line up.
        hessians = [[_diagonal(hessian)] for hessian in hessians]
    sizes = [_typical_entry(hessian) for hessian in hessians]
    importance = np.average([use.importance_shares(passes) for use in sums], 0, sizes)
    count = batch_count * passes
    blocks = [sum(same[1:], same[0]) / count for same in zip(*hessians, strict=True)]
    if not all(np.isfinite(block).all() for block in blocks):
        return None
    sample_count = sum(use.sample_count for use in sums) / passes
    # A channel that a few photographs leave quiet may be loud in others.
    floor = 0.05 + (min(0.25, 10 / photographs) if photographs else 0)
    _add_damping(blocks, count, sample_count, floor)
    for use in sums:  # This comes after the damping, which would otherwise grow with it.
        use.add_shared_costs(blocks, count)
    shortfall = "" if blocks[0].ndim > 1 else "no error compensation: its inputs are not known"
    per_sample = sum(map(len, blocks)) / max(sample_count, 1) if photographs else 0
    overfitting = min(1 + 0.8 * per_sample, _MAX_OVERFITTING)
    blocks = [(block * overfitting).astype(np.float32) for block in blocks]
    covariance = _channel_covariance(sums, sample_count, 0.1 if is_of_language else 0.3)
    return Curvature(importance, blocks, True, shortfall, covariance, is_of_language=is_of_language)


def _channel_covariance(
    sums: list[Sums], sample_count: float, least_damping: float
) -> np.ndarray | None:
    """It is known only if every use of the weight gave one, with a sample for each channel."""
    known = [block for use in sums for block in use.by_channel.blocks()]
    total = sum(known[1:], known[0]) if len(known) == len(sums) else None
    if total is None or sample_count < len(total) or not np.isfinite(total).all():
        return None
    # The inputs decide which channels are active, so the Kronecker form fits this side less well,
    # and it needs much more damping than the Hessian. On MiniLM 0.4 lost 4% less than 0.1.
    damping = least_damping + math.sqrt(len(total) / sample_count)
    np.fill_diagonal(total, np.diag(total) * (1 + damping) + _typical_entry([total]) / 20)
    return total


def _why_unmeasured(sums: list[Sums]) -> str:
    if not sums:
        return "no gradient reaches it from the outputs"
    if all(use.importance.sum() == 0 for use in sums):
        return "its gradient is zero on the calibration data"
    return "its gradient is not finite on the calibration data"


def _add_damping(
    blocks: list[np.ndarray], gradient_count: int, sample_count: float, floor: float
) -> None:
    """Raises the diagonal, so that rounding does not lean on what is only noise in the estimate.

    This also makes each block positive definite. The factors are heuristics, not derived values.
    """
    typical = _typical_entry(blocks)
    for block in blocks:
        if block.ndim == 1:
            # A whole batch gave each entry just one sample, so it needs much more damping.
            block += typical * max(1 / 4, 8 / gradient_count)
        else:
            # The noise in a covariance grows as the root of its size over the number of samples.
            # The least damping, 1%, is that of GPTQ.
            damping = np.clip(0.2 * math.sqrt(len(block) / max(sample_count, 1)), 0.01, 1)
            # The second term is for inputs that were always zero.
            np.fill_diagonal(block, np.diag(block) * (1 + damping) + typical * floor)


def _diagonal(blocks: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([block if block.ndim == 1 else np.diag(block) for block in blocks])


def _typical_entry(blocks: list[np.ndarray]) -> float:
    """The diagonal's median. In a transformer a few entries are thousands of times the rest."""
    diagonal = _diagonal(blocks)
    positive = diagonal[diagonal > 0]
    return max(float(np.median(positive)) if positive.size else 0, 1e-30)  # Within float32's range.


def _sum_of_squares(weight: Weight) -> float:
    values = np.asarray(weight.values(), np.float32)
    return float(np.square(values).sum(dtype=np.float64)) or 1.0


def _uniform_cost(weight: Weight, curvature: Curvature) -> float:
    """The `cost` at which `uniform_curvature` would be as large as this one."""
    mean = float(_diagonal(curvature.blocks).mean())
    return mean * _sum_of_squares(weight) / len(curvature.importance)
