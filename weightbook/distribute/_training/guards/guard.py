"""Decides when the workers compare their weights and their batches."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

import keras

from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives.rows import of_each_worker
from weightbook.distribute._training.guards import pipelines, weights
from weightbook.distribute._training.guards.batches import BatchDigest, refuse_different_batches

# The steps between two comparisons take this many times as long as a comparison.
_STEP_TIME_PER_CHECK_TIME = 400


@dataclasses.dataclass
class _Run:
    """What has happened since the last comparison, and when the next is due.

    Attributes:
        check_seconds: How long it took to compare the weights the last time.
        batches: The hashes of the batches since.
        steps: The number of steps since.
        since: When the last comparison ended.
        interval: After how many steps the next is due. It is 0 until the first.
        has_trained: Whether any step of the run has changed the weights.
        is_augmented: Whether the inputs are known to differ only by random augmentation.
    """

    check_seconds: float
    batches: BatchDigest = dataclasses.field(default_factory=BatchDigest)
    steps: int = 0
    since: float = dataclasses.field(default_factory=time.perf_counter)
    interval: int = 0
    has_trained: bool = False
    is_augmented: bool = False


class Guard:
    """Watches the steps of one model. All workers make the same calls, so they compare together.

    A run is a call of `fit`, `evaluate` or `predict`, with any calls from its callbacks, or a
    series of calls such as `train_on_batch`. At its start the workers take the chief's weights.
    They compare their first batch, and both from time to time and at its end.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model, self._has_ever_trained = model, False
        self._run: _Run | None = None
        self._sources: list[Any] = []

    @contextlib.contextmanager
    def one_run(self, world: World, sources: list[Any]) -> Iterator[None]:
        """Makes the block a run. `sources` are what the user has passed as its data."""
        self._run, self._sources = None, sources
        try:
            yield
            self.end_run(world)
        finally:
            self._run, self._sources = None, []

    def before_step(self, world: World, batch: Any, trains: bool) -> None:
        """A run starts only here, after the callbacks that may load weights."""
        if self._run is None:
            started = time.perf_counter()
            weights.take_chiefs_weights(self._model, world, self._has_ever_trained)
            run = _Run(check_seconds=time.perf_counter() - started)
            run.batches.add(batch)
            self._compare_batches(run, world, of_each_worker(world, run.batches.take()))
            self._run = run
        self._run.has_trained |= trains
        self._has_ever_trained |= trains

    def record(self, batch: Any) -> Any:
        assert self._run is not None
        self._run.batches.add(batch)
        self._run.steps += 1
        return batch

    def after_step(self, world: World) -> None:
        if (run := self._run) and run.steps >= run.interval:
            # The first step has just compared the weights.
            self._compare(run, world, with_weights=run.interval > 0)

    def end_run(self, world: World) -> None:
        run, self._run = self._run, None
        if run:
            self._compare(run, world, with_weights=run.has_trained)

    def _compare_batches(self, run: _Run, world: World, hashes: Any) -> None:
        """`hashes` has a row for each worker, with what its `BatchDigest.take` gave."""
        inputs_differ, labels_differ = (hashes != hashes[0]).any(0)
        if labels_differ or (inputs_differ and not run.batches.has_labels):
            refuse_different_batches()
        # Equal labels alone prove nothing: the shards of data that is sorted by class have them.
        if inputs_differ and not run.is_augmented:
            if not pipelines.differ_only_by_chance(world, self._sources):
                refuse_different_batches()
            run.is_augmented = True

    def _compare(self, run: _Run, world: World, with_weights: bool) -> None:
        step_seconds = (time.perf_counter() - run.since) / max(run.steps, 1)
        interval = math.ceil(_STEP_TIME_PER_CHECK_TIME * run.check_seconds / step_seconds)
        rows = of_each_worker(world, [*run.batches.take(), interval])
        run.steps, run.interval = 0, int(rows[:, -1].min())
        self._compare_batches(run, world, rows[:, :-1])
        if with_weights:
            started = time.perf_counter()  # Only now, since one worker may have waited above.
            weights.check_alike(self._model, world)
            run.check_seconds = time.perf_counter() - started
        run.since = time.perf_counter()
