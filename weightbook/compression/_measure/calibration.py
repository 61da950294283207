"""Measures how the loss curves in each weight, from random gradients of the model's outputs.

For a weight seen as `[channels, columns]`, a change E costs about the sum over channels c of
`importance[c] * E[c] @ hessian @ E[c]`. Both factors come from gradients of the final outputs, so
padding counts for nothing, and the costs of different weights can be compared.
"""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model, clustering
from weightbook._model import Weight
from weightbook.compression import _running, _uses
from weightbook.compression._objective import Objective
from weightbook.compression._progress import Progress

# A Hessian is kept in diagonal blocks of at most this many columns.
_MAX_BLOCK = 4096
# The share of importance that is spread evenly, for channels that the data did not wake.
_FLOOR = 0.02
# A model is probed again, up to four times, while that takes fewer multiplications than this.
_CHEAP = 1e11


@dataclasses.dataclass(frozen=True)
class Curvature:
    """The two factors of one weight's cost.

    Attributes:
        importance: For each channel. It adds up to about 1.
        blocks: The Hessian's diagonal blocks, each positive definite, or only their diagonal.
        is_measured: Whether it comes from data.
    """

    importance: np.ndarray
    blocks: list[np.ndarray]
    is_measured: bool = True


def matrix_shape(weight: Weight) -> tuple[int, int]:
    """How many channels and columns the weight has. A vector is one channel."""
    shape = weight.variable.shape
    channels = math.prod(shape[a] for a in clustering.channel_axes(weight) or ())
    return channels, math.prod(shape) // channels


def assumed(weight: Weight, cost: float) -> Curvature:
    """With nothing measured, the loss is `cost` times the weight's relative squared error."""
    channels, columns = matrix_shape(weight)
    diagonal = np.full(columns, cost * channels / _energy(weight))
    return Curvature(np.full(channels, 1 / channels), [diagonal], is_measured=False)


def calibrate(
    model: keras.Model,
    weights: list[Weight],
    batches: list[Any],
    objective: Objective,
    progress: Progress,
) -> tuple[dict[str, Curvature], float]:
    """Each weight's curvature, and about how many multiplications a call on one batch takes."""
    probe = _model.traced(
        lambda x, seed: _probe(model, weights, objective, x, seed),
        batches,
        tf.TensorSpec([], "int32"),
    )
    sums: dict[str, list[_Sums]] = {weight.key: [] for weight in weights}
    shapes = {weight.key: matrix_shape(weight) for weight in weights}
    count = 0

    def add(x: Any) -> None:
        nonlocal count
        with _model.refusing(model, "calibration_data"):
            results = probe(x, count)
        for key, uses in results.items():
            sums[key] = sums[key] or [_Sums(*shapes[key]) for _ in uses]
            for total, use in zip(sums[key], uses, strict=True):
                total.add(**{name: tensor.numpy() for name, tensor in use.items()})
        count += 1

    for x in progress.through("Calibrating on batch", batches):
        add(x)
    work = sum(total.work for totals in sums.values() for total in totals)
    for x in batches * min(3, int(_CHEAP / max(work, 1))):
        add(x)

    found = {key: _curvature(sums.pop(key), count, count // len(batches)) for key in list(sums)}
    curvatures = {key: curvature for key, curvature in found.items() if curvature is not None}
    # No gradient does not mean no effect: the weight may be behind an argmax, or rarely used.
    costs = [_cost(w, curvatures[w.key]) for w in weights if w.key in curvatures]
    typical = float(np.median(costs)) if costs else 1.0
    curvatures = {w.key: curvatures.get(w.key) or assumed(w, typical) for w in weights}
    return curvatures, work / len(batches)


def _probe(
    model: keras.Model, weights: list[Weight], objective: Objective, x: Any, seed: tf.Tensor
) -> dict[str, list[dict[str, tf.Tensor]]]:
    """For each use of each weight that has a gradient, the arguments of `_Sums.add`."""
    values = {weight: tf.identity(_model.latent(weight.variable)) for weight in weights}
    outputs = _running.outputs(model, x, values)
    sources: list[tuple[Weight, _uses.Use | None]] = []
    for weight, tensor in values.items():
        axis = clustering.channel_axes(weight)
        uses = _uses.uses_of(tensor, axis) if axis else None
        sources += [(weight, use) for use in uses] if uses else [(weight, None)]
    tensors = [values[weight] if use is None else use.output for weight, use in sources]
    gradients = tf.gradients(outputs, tensors, objective.probes(outputs, seed))

    results: dict[str, list[dict[str, tf.Tensor]]] = {}
    for (weight, use), gradient in zip(sources, gradients, strict=True):
        if gradient is not None:
            gradient = tf.convert_to_tensor(gradient)
            terms = _factored(*use.factors(gradient)) if use else _whole(weight, gradient)
            results.setdefault(weight.key, []).append(terms)
    return results


def _whole(weight: Weight, gradient: tf.Tensor) -> dict[str, tf.Tensor]:
    axis, squares = clustering.channel_axes(weight) or (), tf.square(tf.cast(gradient, tf.float32))
    others = [a for a in range(len(gradient.shape)) if a not in axis]
    sums = {"importance": tf.reduce_sum(squares, others), "diagonal": tf.reduce_sum(squares, axis)}
    return {name: tf.reshape(tensor, [-1]) for name, tensor in sums.items()}


def _factored(by_channel: tf.Tensor, by_column: tf.Tensor) -> dict[str, tf.Tensor]:
    if by_channel.dtype.is_integer:
        return {"ids": by_channel, "samples": tf.cast(by_column, tf.float32)}
    squares, samples = tf.square(tf.cast(by_channel, tf.float32)), tf.cast(by_column, tf.float32)
    importance = tf.linalg.matvec(squares, tf.reduce_sum(tf.square(samples), 1), transpose_a=True)
    return {"importance": importance, "samples": samples, "effects": tf.reduce_sum(squares, 1)}


class _Sums:
    """The running sums for one use of a weight."""

    def __init__(self, channels: int, columns: int) -> None:
        self.channels, self.columns = channels, columns
        self.importance, self.lookups = np.zeros(channels), np.zeros(channels)
        self.blocks: list[np.ndarray] = []
        self.samples, self.work, self._effect, self._tempered = 0, 0.0, 0.0, 0.0

    def add(
        self,
        importance: Any = None,
        diagonal: np.ndarray | None = None,
        ids: np.ndarray | None = None,
        samples: Any = None,
        effects: np.ndarray | None = None,
    ) -> None:
        if ids is not None:
            sizes = np.einsum("ij,ij->i", samples, samples)
            importance = np.bincount(ids % self.channels, sizes, self.channels)
            self.lookups += np.bincount(ids % self.channels, sizes > 0, self.channels)
        if effects is not None:
            # By the root of its effect, so that a few samples do not make the whole Hessian.
            tempered = np.sqrt(effects)
            self._effect += effects.sum(dtype=np.float64)
            self._tempered += tempered.sum(dtype=np.float64)
            self.work += float(len(samples)) * self.channels * self.columns
            samples = samples[tempered > 0] * np.sqrt(tempered[tempered > 0, None])
        if diagonal is None:
            self.samples += len(samples)
            parts = np.array_split(samples, -(-samples.shape[1] // _MAX_BLOCK), axis=1)
            blocks = [part.T @ part for part in parts]
        else:
            blocks = [diagonal]
        for total, block in zip(self.blocks, blocks, strict=False):
            total += block
        self.blocks = self.blocks or blocks
        self.importance += importance

    def hessian(self) -> list[np.ndarray]:
        scale = self._effect / self._tempered if self._tempered else 1.0
        positions = self.columns // sum(map(len, self.blocks))  # Of a transposed convolution.
        return [block * np.float64(scale) for block in self.blocks] * positions

    def shares(self, repeats: int) -> np.ndarray:
        # Good and Turing: rows that were seen once tell how often a new row will come.
        unseen = (self.lookups == repeats).sum() * repeats / max(self.lookups.sum(), 1)
        even = min(1, max(_FLOOR, unseen))
        return (1 - even) * self.importance / self.importance.sum() + even / self.channels


def _curvature(uses: list[_Sums], count: int, repeats: int) -> Curvature | None:
    uses = [use for use in uses if 0 < use.importance.sum() < np.inf]
    if not uses:
        return None
    hessians = [use.hessian() for use in uses]
    if len({tuple(map(len, hessian)) for hessian in hessians}) > 1:
        hessians = [[_diagonal(hessian)] for hessian in hessians]
    sizes = [_typical(_diagonal(hessian)) for hessian in hessians]
    importance = np.average([use.shares(repeats) for use in uses], 0, sizes)
    blocks = [sum(same[1:], same[0]) / count for same in zip(*hessians, strict=True)]
    if not all(np.isfinite(block).all() for block in blocks):
        return None

    # The mean would not do here: in a transformer a few columns are thousands of times the rest.
    typical, samples = _typical(_diagonal(blocks)), sum(use.samples for use in uses) / repeats
    for block in blocks:
        if block.ndim == 1:
            block += typical * max(1 / 4, 8 / count)  # Each probe gave it only one sample.
        else:
            # The fewer the samples, the less their correlations are to be trusted.
            doubt = np.clip(0.2 * math.sqrt(len(block) / max(samples, 1)), 0.01, 1)
            np.fill_diagonal(block, np.diag(block) * (1 + doubt) + typical / 20)
    return Curvature(importance, [block.astype(np.float32) for block in blocks])


def _diagonal(blocks: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([block if block.ndim == 1 else np.diag(block) for block in blocks])


def _typical(diagonal: np.ndarray) -> float:
    positive = diagonal[diagonal > 0]
    return max(float(np.median(positive)) if positive.size else 0, 1e-30)  # Within float32's range.


def _energy(weight: Weight) -> float:
    values = np.asarray(tf.cast(_model.latent(weight.variable), tf.float32))
    return float(np.square(values).sum(dtype=np.float64)) or 1.0


def _cost(weight: Weight, curvature: Curvature) -> float:
    """The `cost` for which `assumed` would be of this size."""
    return float(_diagonal(curvature.blocks).mean()) * _energy(weight) / len(curvature.importance)
