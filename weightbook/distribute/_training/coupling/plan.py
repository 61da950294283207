"""Decides how the replicas share a step, by comparing a few examples with two parts of them."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._base.batches import slice_batch
from weightbook._compat import keras_training
from weightbook.distribute._cluster.steps import Combination
from weightbook.distribute._cluster.world import World, entered
from weightbook.distribute._collectives.transfer import allgather_object
from weightbook.distribute._training import shares
from weightbook.distribute._training.coupling import graphs, known
from weightbook.distribute._training.coupling.rehearsal import Key, Rehearsal

MEAN, DIVIDED_MEAN, SUM, NONE = Combination

# What the trainer takes each sort of value for, unless a rehearsal shows otherwise.
_USUAL = dict.fromkeys(("output", "loss", "added", "log"), MEAN) | {"state": SUM, "metrics": SUM}
_USUAL |= dict.fromkeys(("total", "gradients"), DIVIDED_MEAN)
_IN_WORDS = {
    "output": "an output",
    "added": "a term from add_loss",
    "total": "compute_loss",
    "gradients": "the loss in train_step",
    "log": "a logged value",
    "state": "a metric",
}
# Findings about the step as a whole.
_COMMUNICATES, _MAY_BE_DIVIDED = ("communicates", 0), ("may be divided", 0)
_FEWEST_EXAMPLES, _MOST_EXAMPLES = 3, 7
# The relative error that rounding explains, with floats of 32 and of 16 bits.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2


@dataclasses.dataclass(frozen=True)
class Plan:
    """How the replicas share one of a model's steps.

    Attributes:
        unusual: The values that combine in another way than most of their sort, by their keys in a
            `Rehearsal`. A compiled loss, or the "metrics", with NONE get all replicas' outputs.
        whole_batches: Whether every replica must compute the global batch.
        communicates: Whether the user's code calls a collective.
        logged_metrics: As in a `Rehearsal`.
    """

    unusual: dict[Key, Combination] = dataclasses.field(default_factory=dict)
    whole_batches: bool = False
    communicates: bool = False
    logged_metrics: dict[str, int] = dataclasses.field(default_factory=dict)

    def of(self, sort: str, position: Any = 0) -> Combination:
        return self.unusual.get((sort, position), _USUAL[sort])


def make_plan(model: keras.Model, step: str, world: World, batch: Any) -> Plan:
    """The plan for the method `step`, from its first batch. All workers must call this."""
    if known.is_plain(model, step):
        return Plan()
    rehearsal = None
    try:
        rehearsal = Rehearsal(model, step, world, world.size, batch := _few_examples(world, batch))
        trial = _Trial(model, step, world, rehearsal, batch)
    except Exception:  # It is the user's code, which may need a certain size of batch, or NumPy.
        found = _without_trial(model, rehearsal)
    else:
        found = trial.findings()
    found, logged = _agreed(world, found), rehearsal.logged_metrics if rehearsal else {}
    if _MAY_BE_DIVIDED in found:
        raise ValueError(
            f"{model.name} computes its own loss, and it cannot be told whether that is meant for "
            f"one device or already divided among {world.size} replicas. Take its mean over the "
            "examples, and divide by weightbook.distribute.size(), called inside that method."
        )
    communicates = bool(found.pop(_COMMUNICATES, None))
    causes = [_IN_WORDS[key[0]] for key in found if found[key] is NONE and key[0] in _IN_WORDS]
    if not causes:
        return Plan(found, communicates=communicates, logged_metrics=logged)
    problem = f"In {model.name}, {causes[0]} makes the examples of a batch depend on each other"
    if communicates:
        raise ValueError(
            f"{problem}, and sees only its replica's share, while another part of the step calls a "
            "collective. Use weightbook.distribute.allgather in both, or in neither."
        )
    warnings.warn(
        f"{problem}, so every replica computes the whole batch. The results are right, but come no "
        "faster than on one device. To share the work, move that part into a loss or a metric that "
        "you pass to compile, or use weightbook.distribute.allgather in it.",
        stacklevel=1,
    )
    return Plan(whole_batches=True, logged_metrics=logged)


def _agreed(world: World, own: dict[Key, Combination]) -> dict[Key, Combination]:
    """What any worker has found. Each may have looked at other examples."""
    if world.workers == 1:
        return own
    found: dict[Key, Combination] = {}
    with entered(world.of_workers):
        for numbers in allgather_object({key: each.value for key, each in own.items()}):
            for key, number in numbers.items():
                if found.setdefault(key, Combination(number)) != number:
                    found[key] = NONE
    return found


def _without_trial(model: keras.Model, rehearsal: Rehearsal | None) -> dict[Key, Combination]:
    """Any compiled loss or metric is right if it gets the outputs of all replicas."""
    if rehearsal and graphs.communicates(rehearsal.graph.get_operations()):
        return {_COMMUNICATES: NONE}
    losses = enumerate(keras_training.compiled_losses(model))
    found = {("loss", i): NONE for i, loss in losses if not known.is_stock(loss)}
    are_stock = all(map(known.is_stock, keras_training.compiled_metrics(model)))
    return found if are_stock else found | {("metrics", 0): NONE}


def _few_examples(world: World, batch: Any) -> Any:
    """Hardly more than a replica's share, since no more may fit into its memory."""
    batch, replicas = shares.as_tensors(batch), world.size
    if shares.is_split(batch):
        assert world.strategy is not None
        batch, replicas = world.strategy.experimental_local_results(batch)[0], 1
    count = np.clip(int(shares.length_of(batch)) // replicas + 1, _FEWEST_EXAMPLES, _MOST_EXAMPLES)
    return slice_batch(shares.joined([slice_batch(batch, 0, count)] * count), 0, count)


class _Trial:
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

    def findings(self) -> dict[Key, Combination]:
        rehearsal = self._rehearsal
        found: dict[Key, Combination] = {}
        bending = graphs.bending_totals(rehearsal.graph, rehearsal.inputs)
        for key, tensor in rehearsal.measured.items():
            ops = graphs.leading_to(tensor)
            ops &= set(rehearsal.regions.get(key, ops))
            is_whole_loss = key[0] in ("total", "gradients")
            if graphs.communicates(ops):  # Then the user looks after the other replicas.
                found[_COMMUNICATES] = NONE
                if self._is_divided(key):
                    found[key] = DIVIDED_MEAN
                elif is_whole_loss and self._whole[key].any():
                    found[_MAY_BE_DIVIDED] = NONE
            elif ops & bending or (key[0] == "loss" and _may_mix(ops, self._has_rows(key))):
                found[key] = NONE
            else:
                found[key] = self._combination([key])
            if is_whole_loss and found.get(key) in (MEAN, SUM):
                if rehearsal.has_compiled_loss:  # One factor cannot fit both that and the rest.
                    found[key] = NONE
                elif found[key] is MEAN and graphs.divides_by(ops, self._replicas):
                    found[_MAY_BE_DIVIDED] = NONE
        if self._step != "predict_step":
            found |= self._of_metrics(bending, trusts_others=_COMMUNICATES in found)
        return {key: each for key, each in found.items() if each is not _USUAL.get(key[0])}

    def _of_metrics(self, bending: set[Any], trusts_others: bool) -> dict[Key, Combination]:
        model, ops = self._model, self._rehearsal.regions.get(("metrics", 0), [])
        keys = {id(v): ("state", i) for i, v in enumerate(model.metrics_variables)}

        def of(metrics: Sequence[keras.Metric]) -> dict[Key, Combination]:
            found: dict[Key, Combination] = {}
            for metric in metrics:
                own = [keys[id(variable)] for variable in metric.variables]
                # A total that happens to be zero fits anything, so it goes with its count.
                common = self._combination(own) if own else NONE
                found |= {k: self._combination([k]) if common is NONE else common for k in own}
                for key, variable in zip(own, metric.variables, strict=True):
                    if found[key] is not SUM and "float" not in variable.dtype:
                        found[key] = NONE  # An integer cannot hold a replica's fraction.
            return found

        compiled = keras_training.compiled_metrics(model)
        skipped = keras_training.output_loss_metrics(model)
        if known.is_stock(getattr(model, self._step)):
            skipped = [*skipped, *model.metrics[:1]]  # That is the loss.
        taken = {id(v) for metric in [*compiled, *skipped] for v in metric.variables}
        others = [m for m in model.metrics if not taken.intersection(map(id, m.variables))]
        found = {k: each for k, each in of(others).items() if not (trusts_others and each is NONE)}
        if graphs.communicates(ops):
            return found | {_COMMUNICATES: NONE}
        of_compiled = of(compiled)
        if NONE in of_compiled.values() or bending.intersection(ops) or _may_mix(ops, False):
            return found | {("metrics", 0): NONE}
        return found | of_compiled

    def _combination(self, keys: list[Key]) -> Combination:
        """The first way of combining that gives one device's result for all these values."""
        sort = keys[0][0]
        ways = [_USUAL[sort], MEAN, DIVIDED_MEAN, SUM]
        if self._has_rows(keys[0]):
            ways = [MEAN]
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
