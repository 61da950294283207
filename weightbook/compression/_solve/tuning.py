"""With the indices fixed, tunes centroids, scales and biases against the float model's outputs."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _stacking, kernels
from weightbook._base import terminal
from weightbook._codebooks import Codebook, Spec
from weightbook._model import Weight
from weightbook.compression._objective import Objective
from weightbook.compression._running import Runner
from weightbook.compression._work_folder import WorkFolder

# For each weight, a codebook or plain values.
Contents = dict[Weight, _codebooks.Content]

# Adam's peak rate in a run of `_FULL_STEPS`, as a share of each number's unit (see `_Tunable`). A
# shorter run has less time to average out its noise, and so gets a lower rate.
_LEARNING_RATE = 0.01
_FULL_STEPS = 400
# By default, tuning takes at most this many multiplications in the float model. If that allows
# fewer steps than the second number, they would find nothing, and tuning is left out.
_LIMITS = 2e11, 64
# The integer grids of LiteRT and ONNX Runtime gain more from tuning than codebooks, and sooner. On
# MiniLM at 4 bits, twice as many steps gain nothing more.
_LONG_LIMITS = 5e11, 32
# More passes over a small set of batches would only overfit it.
_MAX_EPOCHS = 25
# One batch in this many is not trained on, and tells whether tuning helped.
_HELD_OUT_EVERY = 8
# For a language model, this many batches have enough tokens.
_HELD_OUT_SEQUENCES = 2
# A kill loses no more than this many steps.
_KEPT_EVERY = 8
# More passes than calibration ever makes over a batch.
_UNSEEN = 100
# A part of the way has much less of the steps' noise, and often nearly as much of their gain.
_SHARES_TO_TRY = 1, 0.5, 0.25
# Tuning goes on after a quarter of its steps only if they have lowered the loss by this share.
_REVIEW_AT, _LEAST_GAIN = 4, 0.02
# A lower loss than this is float32's rounding, and leaves nothing to gain.
_NEGLIGIBLE_LOSS = 1e-12
# The memory for the float model's outputs, which a language model would otherwise fill.
_CACHE_BYTES = 2**28


def default_steps(multiplications_per_batch: float, batch_count: int, is_long: bool) -> int:
    """It counts multiplications and not seconds, so that every machine takes the same steps."""
    most, least_steps = _LONG_LIMITS if is_long else _LIMITS
    affordable = int(most / max(multiplications_per_batch, 1))
    longest = min(_FULL_STEPS, _MAX_EPOCHS * batch_count)
    return 0 if affordable < least_steps else min(affordable, longest)


def tune(
    runner: Runner,
    contents: Contents,
    objective: Objective,
    steps: int,
    verbose: terminal.Show = False,
    may_stop: bool = False,
    place: tuple[WorkFolder, Any] | None = None,
    rate: float | None = None,
) -> tuple[Contents, float]:
    """Gives the tuned contents, and their loss on batches that were not trained on.

    If that loss is no lower than before, the contents come back as they were. A single batch has
    to serve for both training and judging. With `may_stop`, it ends early if it does not pay.
    `place` is a folder, and a key under which the steps so far are kept there. `rate` is Adam's
    peak rate, which by default comes from the steps.
    """
    held_out = runner.fitted[::-_HELD_OUT_EVERY]
    if runner.is_language_model:
        held_out = runner.fitted[-min(len(held_out), _HELD_OUT_SEQUENCES) :]
    training = [i for i in runner.fitted if i not in held_out] or held_out
    # Rounding has fitted these very inputs, so variations that it has not seen are fairer.
    if runner.can_vary:
        held_out = [runner.again(i, _UNSEEN + n) for i in held_out for n in range(2)]
    tunables = {weight: _Tunable(weight, content) for weight, content in contents.items()}
    sizes = [x.shape.num_elements() for each in tunables.values() for x in each.starts.values()]
    # A step needs a graph, in which noise from `tf.random` cannot be repeated.
    steps = steps if sizes and not runner.state.has_own_noise else 0
    # One variable holds every change, since tracing an optimizer takes long for each variable.
    changes = tf.Variable(tf.zeros(sum(sizes)))
    rate = rate or _LEARNING_RATE * math.sqrt(min(1, steps / _FULL_STEPS))
    optimizer = _optimizer(changes, steps, rate)
    expected = _cached(runner.expected)

    def loss(x: Any, targets: list[tf.Tensor]) -> tf.Tensor:
        pieces = iter(tf.split(changes, sizes) if sizes else ())
        values = {weight: tunable.values(pieces) for weight, tunable in tunables.items()}
        return objective.loss(targets, runner.outputs(x, values))

    def step(x: Any, targets: list[tf.Tensor]) -> None:
        (gradient,) = tf.gradients(loss(x, targets), changes, unconnected_gradients="zero")
        optimizer.apply([gradient], [changes])

    specs = [tf.TensorSpec([None] * len(y.shape)) for y in expected(held_out[0])]
    measure, train = (runner.by_batch(function, specs) for function in (loss, step))

    def held_out_loss() -> float:
        return float(np.mean([measure(i, expected(i)) for i in held_out]))

    first_loss = held_out_loss()
    if not steps or not first_loss > _NEGLIGIBLE_LOSS:
        return contents, first_loss
    shuffled = np.random.default_rng(0).permutation
    epochs = range(math.ceil(steps / len(training)))
    order = [
        runner.again(i, _UNSEEN + epoch) for epoch in epochs for i in shuffled(training).tolist()
    ]

    def best_part() -> tuple[float, np.ndarray]:
        """The loss and the changes of the best share of the way so far."""
        learned, found = changes.numpy(), []
        for share in _SHARES_TO_TRY:
            changes.assign(share * learned)
            found.append((np.nan_to_num(held_out_loss(), nan=np.inf), share))
        changes.assign(learned)
        return min(found)[0], min(found)[1] * learned

    state = {str(i): variable for i, variable in enumerate([changes, *optimizer.variables])}
    folder, key = place or (None, None)
    if folder and key in folder:
        for name, value in folder[key].items():
            state[name].assign(value)
    first = int(optimizer.iterations)
    try:
        left = terminal.track("Tuning, step", order[first - 1 : steps], show=verbose)
        for done, i in enumerate(left, first):
            train(i, expected(i))
            is_review = may_stop and done == steps // _REVIEW_AT
            if is_review and not best_part()[0] < (1 - _LEAST_GAIN) * first_loss:
                break
            if folder and not done % _KEPT_EVERY:
                folder[key] = {name: variable.numpy() for name, variable in state.items()}
    except LookupError:  # An operation of the model has no gradient.
        return contents, first_loss

    best_loss, best_changes = best_part()
    if not best_loss < first_loss:
        return contents, first_loss
    pieces = iter(tf.split(best_changes, sizes))
    return {weight: tunable.content(pieces) for weight, tunable in tunables.items()}, best_loss


def _optimizer(variable: tf.Variable, steps: int, peak: float) -> keras.Optimizer:
    """Adam, which warms up for an eighth of the steps and then decays to zero."""
    warmup = steps // 8
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, max(1, steps - warmup), warmup_target=peak, warmup_steps=warmup + 1
    )
    # The run is short, so the momentum is too. The gradients are tiny, so epsilon must be smaller.
    optimizer = keras.optimizers.Adam(schedule, beta_1=0.8, epsilon=1e-12)
    optimizer.build([variable])
    optimizer.iterations.assign(1)  # At 0 the rate is zero, and the step would be wasted.
    return optimizer


def _cached(function: Callable[[int], Any]) -> Callable[[int], Any]:
    """Keeps the outputs that `function` gives for each batch, while there is room."""
    cache: dict[int, Any] = {}

    def result(i: int) -> Any:
        outputs = cache[i] if i in cache else function(i)
        if (len(cache) + 1) * sum(4 * y.shape.num_elements() for y in outputs) <= _CACHE_BYTES:
            cache[i] = outputs
        return outputs

    return result


class _Tunable:
    """The float arrays of one weight. Each number is its start, plus a change times its unit.

    Adam moves every change at about the same rate, so the unit sets how far a number can go.

    Attributes:
        starts: The arrays before tuning, as float32, by their role in the codebook.
    """

    def __init__(self, weight: Weight, content: _codebooks.Content) -> None:
        self._spec: Spec | None = None
        if isinstance(content, Codebook):
            self._spec, self._arrays = content.spec, content.arrays
            self._units = _codebook_units(content)
            self._indices = tf.constant(content.indices)  # One copy, for all the graphs.
        else:
            # Only a pruned kernel is tuned as floats, and its zeros stay.
            is_free = content != 0 if content.ndim > 1 and _codebooks.is_pruned(content) else 1
            self._arrays, self._units = {"values": content}, {"values": _rms(content) * is_free}
        self.starts = _as_tensors({role: self._arrays[role] for role in self._units})
        # A change could break a constraint, and would be lost in rounding to a narrower type.
        if weight.variable.constraint is not None or weight.variable.dtype != "float32":
            self._units = dict.fromkeys(self._units, 0)
        self._units = _as_tensors(self._units)

    def values(self, changes: Iterator[tf.Tensor]) -> tf.Tensor:
        """The weight's values, as a differentiable function of the next few changes."""
        tuned = self._tuned(changes)
        if self._spec is None:
            return tuned["values"]
        arrays = self._arrays | tuned | {"indices": self._indices}
        return tf.cast(
            _codebooks.decode(self._spec, arrays, _DifferentiableOps()), self._spec.dtype
        )

    def content(self, changes: Iterator[tf.Tensor]) -> _codebooks.Content:
        """The same weight, as it is to be stored."""
        tuned = {role: tensor.numpy() for role, tensor in self._tuned(changes).items()}
        if self._spec is None:
            return tuned["values"]
        if "grid_scales" in tuned:
            tuned["grid_scales"] = np.maximum(tuned["grid_scales"], _codebooks.MIN_GRID_SCALE)
        return Codebook.from_arrays(self._spec, self._arrays | tuned)

    def _tuned(self, changes: Iterator[tf.Tensor]) -> dict[str, tf.Tensor]:
        return {
            role: start + tf.reshape(next(changes), start.shape) * self._units[role]
            for role, start in self.starts.items()
        }


def _as_tensors(arrays: dict[str, Any]) -> dict[str, tf.Tensor]:
    """A graph reads a tensor where it is. Of an array it would hold about ten copies."""
    return {role: tf.constant(np.asarray(array, np.float32)) for role, array in arrays.items()}


def _codebook_units(codebook: Codebook) -> dict[str, Any]:
    """For each array that can be tuned, a change about as large as the errors of rounding."""
    spec, arrays = codebook.spec, codebook.arrays
    if spec.is_coded:  # Its scales take few bits only as long as they keep their coarse values.
        return {}
    if spec.is_grid:
        # Such a change of scale moves the grid's outermost value by one step.
        units = {"grid_scales": arrays["grid_scales"].astype(np.float32) * 2.0 ** (1 - spec.bits)}
        if "columns" in arrays:
            # Offsets take a product of their own in a runtime, so a weight without them gets none.
            step = np.median(arrays["grid_scales"].astype(np.float32)) * arrays["columns"][1].any()
            units["columns"] = arrays["columns"][0] * [[2.0 ** (1 - spec.bits)], [step]]
        return units
    # For a centroid, that is the mean distance to its two neighbours.
    table = codebook.centroids.astype(np.float32)
    padded = np.pad(table, [(0, 0)] * (table.ndim - 1) + [(1, 1)], "edge")
    gaps = (padded[..., 2:] - padded[..., :-2]) / 2 * (table != 0)  # A pruned weight's zero stays.
    units = {"centroids": spec.from_table(gaps)}
    if "channel_scales" in arrays:
        # A channel's 2^bits centroids span about four times its RMS.
        relative_gaps = 2.0 ** (2 - np.take(spec.group_bits, arrays["groups"]))
        units["channel_scales"] = arrays["channel_scales"].astype(np.float32) * relative_gaps
        if "columns" in arrays:
            for_scales, for_offsets = relative_gaps.mean(), np.median(units["centroids"])
            units["columns"] = arrays["columns"][0] * [[for_scales], [for_offsets]]
    return units


class _DifferentiableOps(_stacking.TensorFlowOps):
    """Adds our fused lookup to the ops of `decode`, with a gradient for the centroids."""

    def look_up(self, table: Any, indices: Any, axis: tuple[int, ...] | None) -> tf.Tensor:
        @tf.custom_gradient
        def look_up(table: tf.Tensor) -> Any:
            def backward(gradient: Any) -> tf.Tensor:
                gradient = tf.convert_to_tensor(gradient)  # An embedding's is sparse.
                return kernels.centroid_gradient(gradient, indices, table.shape[-1], axis)

            return kernels.gather_centroids(indices, table, axis), backward

        if isinstance(table, np.ndarray):  # The integers of a grid, which are not tuned.
            return kernels.gather_centroids(indices, table, axis)
        return look_up(table)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
