"""Decides how the replicas share a step, from what all workers have found in a trial of it."""

import dataclasses
import warnings
from typing import Any

import keras

from weightbook._compat import keras_training
from weightbook.distribute._cluster.steps import Combination
from weightbook.distribute._cluster.world import World, entered
from weightbook.distribute._collectives.transfer import allgather_object
from weightbook.distribute._training.coupling import graphs, known
from weightbook.distribute._training.coupling.rehearsal import Key, Rehearsal
from weightbook.distribute._training.coupling.trial import (
    NONE,
    USUAL,
    Findings,
    Trial,
    few_examples,
)

# The sorts of values that cannot be given the outputs of all replicas, as a message names them.
_IN_WORDS = {
    "output": "an output",
    "added": "a term from add_loss",
    "total": "compute_loss",
    "gradients": "the loss in train_step",
    "log": "a logged value",
    "state": "a metric",
}


@dataclasses.dataclass(frozen=True)
class Sharing:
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
        return self.unusual.get((sort, position), USUAL[sort])


def decide_sharing(model: keras.Model, step: str, world: World, batch: Any) -> Sharing:
    """How to share the method `step`, judged by its first batch. All workers must call this."""
    if known.is_plain(model, step):
        return Sharing()
    rehearsal = None
    try:
        examples = few_examples(world, batch)
        rehearsal = Rehearsal(model, step, world, world.size, examples)
        trial = Trial(model, step, world, rehearsal, examples)
    except Exception:  # It is the user's code, which may need a certain size of batch, or NumPy.
        own = _without_trial(model, rehearsal)
    else:
        own = trial.findings()
    found = own if world.workers == 1 else _of_all_workers(world, own)
    logged = rehearsal.logged_metrics if rehearsal else {}

    if found.may_be_divided:
        raise ValueError(
            f"{model.name} computes its own loss, and it cannot be told whether that is meant for "
            f"one device or already divided among {world.size} replicas. Take its mean over the "
            "examples, and divide by weightbook.distribute.size(), called inside that method."
        )
    coupled = [sort for (sort, _), each in found.unusual.items() if each is NONE]
    causes = [_IN_WORDS[sort] for sort in coupled if sort in _IN_WORDS]
    if not causes:
        return Sharing(found.unusual, communicates=found.communicates, logged_metrics=logged)
    problem = f"In {model.name}, {causes[0]} makes the examples of a batch depend on each other"
    if found.communicates:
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
    return Sharing(whole_batches=True, logged_metrics=logged)


def _of_all_workers(world: World, own: Findings) -> Findings:
    """What any worker has found. Each may have looked at other examples."""
    own_numbers = {key: combination.value for key, combination in own.unusual.items()}
    with entered(world.of_workers):
        reports = allgather_object((own_numbers, own.communicates, own.may_be_divided))
    numbers, communicates, may_be_divided = zip(*reports, strict=True)
    unusual: dict[Key, Combination] = {}
    for of_one_worker in numbers:
        for key, number in of_one_worker.items():
            agrees = unusual.get(key, number) == number
            unusual[key] = Combination(number) if agrees else NONE
    return Findings(unusual, any(communicates), any(may_be_divided))


def _without_trial(model: keras.Model, rehearsal: Rehearsal | None) -> Findings:
    """Any compiled loss or metric is right if it gets the outputs of all replicas."""
    if rehearsal and graphs.communicates(rehearsal.graph.get_operations()):
        return Findings({}, communicates=True)
    losses = enumerate(keras_training.compiled_losses(model))
    unusual = {("loss", i): NONE for i, loss in losses if not known.is_stock(loss)}
    if not all(map(known.is_stock, keras_training.compiled_metrics(model))):
        unusual["metrics", 0] = NONE
    return Findings(unusual)
