"""With the indices fixed, tunes centroids, scales and biases against the float model's outputs."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model, kernels
from weightbook._codebooks import Codebook, split_shape
from weightbook._model import Weight
from weightbook.compression import _running
from weightbook.compression._objective import Objective
from weightbook.compression._progress import Progress

Contents = dict[Weight, _codebooks.Content]

# Adam's step, as a share of the unit of each number. It is lower with fewer steps than these.
_RATE, _MANY_STEPS = 0.01, 400
# By default, tuning makes at most this many multiplications in the float model,
_WORK = 1e12
# and is left out if that allows fewer steps than these, which would find nothing.
_FEW_STEPS = 64
_CACHE_BYTES = 2**28


def default_steps(work: float, batches: int) -> int:
    """From the multiplications that a batch takes, so that it is the same on every machine."""
    affordable = int(_WORK / max(work, 1))
    return 0 if affordable < _FEW_STEPS else min(affordable, _MANY_STEPS, 25 * batches)


def tune(
    model: keras.Model,
    contents: Contents,
    batches: list[Any],
    objective: Objective,
    steps: int,
    progress: Progress,
) -> tuple[Contents, float]:
    """The tuned contents and their loss on batches that tuning did not see.

    If that loss is no lower than before, the contents come back as they were.
    """
    held_out = range(len(batches) - 1, -1, -8)
    seen = [i for i in range(len(batches)) if i not in held_out] or [0]
    parts = {weight: _Part(weight, content) for weight, content in contents.items()}
    sizes = [array.size for part in parts.values() for array in part.starts]
    # One variable for all, since tracing an optimizer takes long for each that it has.
    moves = tf.Variable(tf.zeros(sum(sizes)))
    rate = _RATE * math.sqrt(min(1, steps / _MANY_STEPS))
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, max(1, steps - steps // 8), warmup_target=rate, warmup_steps=steps // 8 + 1
    )
    optimizer = keras.optimizers.Adam(schedule, beta_1=0.8, epsilon=1e-12)
    optimizer.build([moves])
    optimizer.iterations.assign(1)
    expected = _remembered(
        _model.traced(lambda x: _running.outputs(model, x, {}), batches), batches
    )

    def loss(x: Any, targets: list[tf.Tensor]) -> tf.Tensor:
        pieces = iter(tf.split(moves, sizes))
        values = {weight: part.values(pieces) for weight, part in parts.items()}
        return objective.loss(targets, _running.outputs(model, x, values))

    def step(x: Any, targets: list[tf.Tensor]) -> None:
        (gradient,) = tf.gradients(loss(x, targets), moves, unconnected_gradients="zero")
        optimizer.apply([gradient], [moves])

    specs = [tf.TensorSpec([None] * len(y.shape)) for y in expected(0)]
    measure, train = (_model.traced(function, batches, specs) for function in (loss, step))

    def held_out_loss() -> float:
        return float(np.mean([measure(batches[i], expected(i)) for i in held_out]))

    before = held_out_loss()
    if not steps or not before > 1e-12:
        return contents, before
    shuffle = np.random.default_rng(0).permutation
    order = np.concatenate([shuffle(seen) for _ in range(math.ceil(steps / len(seen)))])[:steps]
    for i in progress.through("Tuning, step", order.tolist()):
        train(batches[i], expected(i))
    # A shorter move has much less of the steps' noise, and often nearly as much of their gain.
    best, whole = (before, 0.0), moves.numpy()
    for share in 1, 0.5, 0.25:
        moves.assign(share * whole)
        best = min(best, (np.nan_to_num(held_out_loss(), nan=np.inf), share))
    after, share = best
    if not share:
        return contents, before
    moves.assign(share * whole)
    pieces = iter(tf.split(moves, sizes))
    return {weight: part.content(pieces) for weight, part in parts.items()}, after


def _remembered(function: Callable[[Any], Any], batches: list[Any]) -> Callable[[int], Any]:
    """`function(batches[i])`, kept while there is room."""
    kept: dict[int, Any] = {}

    def result(i: int) -> Any:
        outputs = kept[i] if i in kept else function(batches[i])
        if (len(kept) + 1) * sum(4 * y.shape.num_elements() for y in outputs) <= _CACHE_BYTES:
            kept[i] = outputs
        return outputs

    return result


class _Part:
    """The numbers of one weight that can be tuned: each is its start, plus a move times a unit."""

    def __init__(self, weight: Weight, content: _codebooks.Content) -> None:
        self._content, self._dtype = content, weight.variable.dtype
        self._units: list[Any]
        if not isinstance(content, Codebook):
            self.starts, self._units = [content], [_rms(content)]
        else:
            self._indices = tf.constant(content.indices)
            centroids, grouping = content.centroids.astype(np.float32), content.grouping
            # The gap to the next centroid but one, which is also about the size of the errors.
            padded = np.pad(centroids, [(0, 0)] * (centroids.ndim - 1) + [(1, 1)], "edge")
            gaps = (padded[..., 2:] - padded[..., :-2]) / 2
            self.starts, self._units = [centroids], [gaps]
            if grouping is not None:
                scales = grouping.scales.astype(np.float32)
                steps = 2.0 ** (2 - np.take(grouping.bits, grouping.groups))
                self.starts = [centroids[grouping.used()], scales]
                self._units = [gaps[grouping.used()], scales * steps]
                if (columns := grouping.columns) is not None:
                    self.starts.append(columns)
                    self._units.append(columns[0] * [[steps.mean()], [np.median(self._units[0])]])
        if weight.variable.constraint is not None or self._dtype != "float32":
            self._units = [0] * len(self.starts)

    def values(self, moves: Iterator[tf.Tensor]) -> tf.Tensor:
        numbers, book = self._numbers(moves), self._content
        if not isinstance(book, Codebook):
            return numbers[0]
        if (grouping := book.grouping) is None:
            return tf.cast(self._gathered(numbers[0], book), self._dtype)
        positions = _codebooks.padded_positions(grouping.bits)
        table = tf.identity(tf.gather(numbers[0], positions))
        table = tf.gather(table, grouping.groups.astype(np.int32)) * numbers[1][:, None]
        values = self._gathered(table, book)
        if grouping.columns is None:
            return values
        across = split_shape(book.indices.shape, book.axis or ())[1]
        scales, offsets = tf.unstack(tf.reshape(numbers[2], [2, *across]))
        return values * scales + offsets

    def content(self, moves: Iterator[tf.Tensor]) -> _codebooks.Content:
        numbers, book = [tensor.numpy() for tensor in self._numbers(moves)], self._content
        if not isinstance(book, Codebook):
            return numbers[0]
        if (grouping := book.grouping) is None:
            return dataclasses.replace(book, centroids=numbers[0].astype(self._dtype))
        columns = None if grouping.columns is None else numbers[2]
        grouping = dataclasses.replace(grouping, scales=numbers[1].astype("f2"), columns=columns)
        centroids = numbers[0][_codebooks.padded_positions(grouping.bits)]
        return dataclasses.replace(book, centroids=centroids, grouping=grouping)

    def _numbers(self, moves: Iterator[tf.Tensor]) -> list[tf.Tensor]:
        return [
            start + tf.reshape(next(moves), start.shape) * np.asarray(unit, np.float32)
            for start, unit in zip(self.starts, self._units, strict=True)
        ]

    def _gathered(self, table: tf.Tensor, book: Codebook) -> tf.Tensor:
        @tf.custom_gradient
        def gather(table: tf.Tensor) -> Any:
            def backward(gradient: Any) -> tf.Tensor:
                gradient, k = tf.convert_to_tensor(gradient), table.shape[-1]
                return kernels.centroid_gradient(gradient, self._indices, k, book.axis)

            return kernels.gather_centroids(self._indices, table, book.axis), backward

        return gather(table)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
