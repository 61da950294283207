"""Finds how a step's values combine, by comparing a few examples with two parts of them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._base.batches import slice_batch
from weightbook._compat import keras_training
from weightbook.distribute._cluster.steps import Combination
from weightbook.distribute._cluster.world import World
from weightbook.distribute._training import shares
from weightbook.distribute._training.coupling import graphs, known
from weightbook.distribute._training.coupling.rehearsal import Key, Rehearsal

MEAN, DIVIDED_MEAN, SUM, NONE = Combination

# What the trainer takes each sort of value for, unless a rehearsal shows otherwise.
USUAL = dict.fromkeys(("output", "loss", "added", "log"), MEAN) | {"state": SUM, "metrics": SUM}
USUAL |= dict.fromkeys(("total", "gradients"), DIVIDED_MEAN)
_FEWEST_EXAMPLES, _MOST_EXAMPLES = 3, 7
# The relative error that rounding explains, with floats of 32 and of 16 bits.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2


@dataclasses.dataclass
class Findings:
    """What is known of a step.

    Attributes:
        unusual: The values that do not combine as `USUAL` says, by their keys in a `Rehearsal`.
        communicates: Whether the user's code calls a collective.
        may_be_divided: Whether the user's own loss could be meant for one device, or for a replica.
    """

    unusual: dict[Key, Combination]
    communicates: bool = False
    may_be_divided: bool = False


def few_examples(world: World, batch: Any) -> Any:
    """Hardly more than a replica's share, since no more may fit into its memory."""
    batch, replicas = shares.as_tensors(batch), world.size
    if shares.is_split(batch):
        assert world.strategy is not None
        batch, replicas = world.strategy.experimental_local_results(batch)[0], 1
    count = np.clip(int(shares.length_of(batch)) // replicas + 1, _FEWEST_EXAMPLES, _MOST_EXAMPLES)
    return slice_batch(shares.joined([slice_batch(batch, 0, count)] * count), 0, count)


class Trial:
    """The values of a step on some examples, on two parts of them, and on one device."""

    def __init__(
        self, model: keras.Model, step: str, world: World, rehearsal: Rehearsal, batch: Any
    ) -> None:
        self._model, self._step, self._replicas = model, step, world.size
        count = int(shares.length_of(batch))
        middle = (count - 1) // 2
        self._fraction = middle / max(count, 1)
        self._rehearsal = rehearsal
        self._whole = self._one_device = rehearsal.run(batch)
        self._nudged = rehearsal.run(_nudged(batch))
        if rehearsal.counts_replicas:
            self._one_device = Rehearsal(model, step, world, 1, batch).run(batch)
        self._parts = []
        for start, end in (0, middle), (middle, count):
            try:
                self._parts.append(rehearsal.run(slice_batch(batch, start, end)))
            except tf.errors.InvalidArgumentError:  # As for labels that are places in the batch.
                self._parts.append({key: x * np.nan for key, x in self._whole.items()})
        types = {layer.compute_dtype for layer in keras_training.layers_in(model)}
        self._tolerance = _HALF_TOLERANCE if types & {"float16", "bfloat16"} else _TOLERANCE
        self._findings = Findings({})

    def findings(self) -> Findings:
        bending = graphs.bending_totals(self._rehearsal.graph, self._rehearsal.inputs)
        found = {key: self._of_value(key, bending) for key in self._rehearsal.measured}
        if self._step != "predict_step":
            found |= self._of_own_metrics()
            found |= self._of_compiled_metrics(bending)
        self._findings.unusual = {k: each for k, each in found.items() if each is not USUAL[k[0]]}
        return self._findings

    def _of_value(self, key: Key, bending: set[tf.Operation]) -> Combination:
        rehearsal, sort = self._rehearsal, key[0]
        is_whole_loss = sort in ("total", "gradients")
        ops = graphs.leading_to(rehearsal.measured[key])
        ops &= set(rehearsal.regions.get(key, ops))
        if graphs.communicates(ops):  # Then the user looks after the other replicas.
            self._findings.communicates = True
            if self._is_divided(key):
                return DIVIDED_MEAN
            if is_whole_loss and self._whole[key].any():
                self._findings.may_be_divided = True
            return USUAL[sort]
        if ops & bending or (sort == "loss" and _may_mix(ops, self._has_rows(key))):
            return NONE

        combination = self._combination([key])
        if is_whole_loss and combination in (MEAN, SUM) and rehearsal.has_compiled_loss:
            return NONE  # One factor cannot fit both that loss and the rest.
        if is_whole_loss and combination is MEAN and graphs.divides_by(ops, self._replicas):
            self._findings.may_be_divided = True
        return combination

    def _of_own_metrics(self) -> dict[Key, Combination]:
        """Of those that the user's layers or step update."""
        model = self._model
        of_keras = keras_training.compiled_metrics(model) + keras_training.output_loss_metrics(
            model
        )
        if known.is_stock(getattr(model, self._step)):
            of_keras += model.metrics[:1]  # That is the loss.
        taken = {id(variable) for metric in of_keras for variable in metric.variables}
        found = self._of_states(
            [m for m in model.metrics if taken.isdisjoint(map(id, m.variables))]
        )
        if self._findings.communicates:  # The user looks after those that fit nothing.
            return {key: each for key, each in found.items() if each is not NONE}
        return found

    def _of_compiled_metrics(self, bending: set[tf.Operation]) -> dict[Key, Combination]:
        ops = self._rehearsal.regions.get(("metrics", 0), [])
        if graphs.communicates(ops):
            self._findings.communicates = True
            return {}
        found = self._of_states(keras_training.compiled_metrics(self._model))
        if NONE in found.values() or bending.intersection(ops) or _may_mix(ops, False):
            return {("metrics", 0): NONE}
        return found

    def _of_states(self, metrics: Sequence[keras.Metric]) -> dict[Key, Combination]:
        """Of each variable of these metrics."""
        positions = {id(v): i for i, v in enumerate(self._model.metrics_variables)}
        found: dict[Key, Combination] = {}
        for metric in metrics:
            keys = [("state", positions[id(variable)]) for variable in metric.variables]
            # A total that happens to be zero fits anything, so it goes with its count.
            common = self._combination(keys) if keys else NONE
            for key, variable in zip(keys, metric.variables, strict=True):
                found[key] = self._combination([key]) if common is NONE else common
                if found[key] is not SUM and "float" not in variable.dtype:
                    found[key] = NONE  # An integer cannot hold a replica's fraction.
        return found

    def _combination(self, keys: list[Key]) -> Combination:
        """The first way of combining that gives one device's result for all these values."""
        sort = keys[0][0]
        ways = [MEAN] if self._has_rows(keys[0]) else [USUAL[sort], MEAN, DIVIDED_MEAN, SUM]
        return next((way for way in ways if all(self._fits(key, way) for key in keys)), NONE)

    def _is_divided(self, key: Key) -> bool:
        """Whether the value is nearer to a replica's part of one device's than to all of it."""
        own, expected = self._whole[key], self._one_device.get(key, self._whole[key])
        return bool(
            np.linalg.norm(own * self._replicas - expected) < np.linalg.norm(own - expected)
        )

    def _has_rows(self, key: Key) -> bool:
        return key[0] in ("output", "loss") and self._whole[key].ndim > 0

    def _fits(self, key: Key, way: Combination) -> bool:
        whole, (first, second) = self._whole[key], (part[key] for part in self._parts)
        expected, noise = self._one_device.get(key, whole), self._nudged[key] - whole
        if not np.isfinite(expected + noise).all():
            return True  # Nothing can be told.
        if self._has_rows(key):
            fit = first.shape[1:] == second.shape[1:] == whole.shape[1:]
            combined = np.concatenate([first, second]) if fit else np.zeros(0)
        elif first.shape != second.shape:
            return False
        elif way is SUM:
            # Each further replica would add what does not depend on the examples once more.
            combined = whole + (self._replicas - 1) * (first + second - whole)
            noise = noise * self._replicas
        else:
            combined = self._fraction * first + (1 - self._fraction) * second
            if way is DIVIDED_MEAN:
                combined, noise = combined * self._replicas, noise * self._replicas
        limit = self._tolerance * np.linalg.norm(expected) + 4 * np.linalg.norm(noise)
        return combined.shape == expected.shape and np.linalg.norm(combined - expected) <= limit


def _may_mix(ops: Any, has_rows: bool) -> bool:
    """For a compiled loss or metric, where doubt costs little. One number can agree by chance."""
    return graphs.pairs_or_picks(ops) or (not has_rows and graphs.hides_ops(ops))


def _nudged(batch: Any) -> Any:
    """The batch with inputs that differ by a rounding error, to see how far the model takes one."""

    def nudge(x: Any) -> Any:
        if not isinstance(x, tf.Tensor) or not x.dtype.is_floating:
            return x
        return tf.where(x == tf.round(x), x, x * (1 + 1e-6))  # A whole number may be an id.

    if isinstance(batch, tuple):
        return keras.tree.map_structure(nudge, batch[0]), *batch[1:]
    return keras.tree.map_structure(nudge, batch)
