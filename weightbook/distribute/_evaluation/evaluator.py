"""`CheckpointedEvaluator`: an evaluation that saves its progress, and resumes after a kill."""

import contextlib
import itertools
import numbers
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from weightbook import _assets
from weightbook._base import arguments, files
from weightbook.distribute._cluster import watchdog
from weightbook.distribute._cluster.world import (
    World,
    current_world,
    entered,
    known_world,
    world_of_variables,
)
from weightbook.distribute._collectives.transfer import allgather, barrier, from_chief
from weightbook.distribute._evaluation import digests, metric_runner, records, schedule
from weightbook.distribute._evaluation.metric_runner import MetricRunner, Progress, Results
from weightbook.distribute._evaluation.vocabularies import Vocabularies
from weightbook.distribute._training.guards.batches import refuse_different_batches
from weightbook.distribute._training.guards.lengths import check_lengths
from weightbook.distribute._training.guards.weights import take_chiefs_weights

# For each digest in a stored record, what the warning says if it is not this evaluation's.
_MISMATCHES = {
    "weights": "other weights",
    "vocabularies": "other vocabularies",
    "metrics": "other metrics",
    "data": "another data set",
}


class CheckpointedEvaluator:
    """Evaluates a model on a long data set, and after a kill resumes from where it last saved.

    >>> targets = model(x) + 0.5
    >>> dataset = tf.data.Dataset.from_tensor_slices((x, targets)).batch(16)
    >>> evaluator = wb.distribute.CheckpointedEvaluator(dataset, ["mae"], "run", save_every=2)
    >>> round(evaluator.evaluate(model, step=100)["mae"], 3)
    0.5
    >>> tf.io.gfile.listdir("run/eval/step_100")  # For this step, the model never runs again.
    ['results.json']

    Args:
        dataset: A finite `tf.data.Dataset` of batches `(x, y)` or `(x, y, sample_weight)`, in
            the same order on every pass and every worker.
        metrics: As for `compile`. Their own state is neither read nor changed.
        directory: Holds `NAME/step_N/` for each step, and TensorBoard's files in `NAME/`.
        save_every: The number of batches between two saves, and so the most that are repeated.
        name: Keeps evaluations that share a directory apart.
    """

    def __init__(
        self,
        dataset: tf.data.Dataset,
        metrics: Any,
        directory: files.Path,
        save_every: int = 100,
        *,
        name: str = "eval",
    ) -> None:
        _check_dataset(dataset)
        if not isinstance(metrics, dict):
            metrics = list(metrics) if isinstance(metrics, list | tuple) else [metrics]
        if not keras.tree.flatten(metrics) or metrics == [None]:
            raise ValueError("metrics is empty. Give some, such as ['accuracy'].")
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise ValueError(f"name must be letters, digits, '_', '.' and '-'; got {name!r}.")
        self._dataset, self._metrics, self._name = dataset, metrics, name
        self._root = os.path.join(files.as_path(directory, "directory"), name)
        self._save_every = _as_count(save_every, "save_every", 1)
        self._task_digests = digests.of_task(metrics, dataset)
        self._runner: MetricRunner | None = None
        self._traced_with: Any = None  # The digests of what the runner holds as constants.
        self._values: int | None = None  # The digest of all the data, once that has been read.

    def evaluate(self, model: keras.Model, step: Any) -> Results:
        """The metrics of `model`, from this step's stored results if there are any.

        If the model was created under a strategy, every worker must call this.

        Args:
            model: A built Keras model. It need not be compiled.
            step: The training step, which names the folder: an integer or a variable.

        Returns:
            A float for each metric's name, or a list where a metric gives several.
        """
        step, world = _as_count(step, "step", 0), _world_of(model)
        folder = records.folder_of(self._root, step)
        # Several workers may also evaluate a model that is not distributed. One of them writes.
        is_chief = world.worker == known_world().worker == 0
        with entered(world), watchdog.reporting_lost_workers(world):
            if world.workers > 1:
                take_chiefs_weights(model, world, has_trained=True)
            _assets.refresh(model)  # The caller may have restored it from a checkpoint.
            identity = digests.of_model(model) | self._task_digests
            path = os.path.join(folder, records.RESULTS)
            results = self._stored_results(path, identity)
            if results is None:
                results = self._run(model, world, folder, identity, is_chief)
                if is_chief:
                    _write_summaries(self._root, step, results)
                    records.write(path, identity | {"results": results, "values": self._values})
            if is_chief:
                records.remove_progress(folder)
            barrier()
        return results

    def callback(self, every: int = 1) -> keras.callbacks.Callback:
        """A callback for `fit` that evaluates once in `every` epochs.

        The step is the optimizer's. Each result joins the epoch's logs as `NAME_METRIC`.
        """
        every = _as_count(every, "every", 1)
        return schedule.EvaluationCallback(self.evaluate, self._root, self._name, every)

    def follow(
        self,
        model: keras.Model,
        directory: files.Path,
        *,
        checkpoint: tf.train.Checkpoint | None = None,
        until: int | None = None,
        timeout: float | None = None,
    ) -> dict[int, Results]:
        """Evaluates each checkpoint of a `tf.train.CheckpointManager`, as it appears.

        Args:
            model: A built model, which each checkpoint is restored into.
            directory: The manager's. A checkpoint's number is taken for its step.
            checkpoint: What to restore. By default `tf.train.Checkpoint(model=model)`, with
                `vocabularies=Vocabularies(model)` if the model has a layer that adapts one.
            until: Returns once a checkpoint with this number, or a later one, is evaluated.
            timeout: Returns after this many seconds without a new checkpoint.

        Returns:
            The results by step.
        """
        until = None if until is None else _as_count(until, "until", 0)
        path, world = files.as_path(directory, "directory"), _world_of(model)
        results = {}
        with entered(world):
            adapted = [] if checkpoint else _assets.adapted_layers(model)
            extra = {"vocabularies": Vocabularies(model)} if adapted else {}
            checkpoint = checkpoint or tf.train.Checkpoint(model=model, **extra)
            for step in schedule.restore_checkpoints(checkpoint, path, timeout, adapted):
                results[step] = self.evaluate(model, step)
                if until is not None and step >= until:
                    break
        return results

    def prune(self, older_than: float = 3600) -> list[int]:
        """Removes this name's unfinished evaluations, and keeps every result.

        Args:
            older_than: Keeps those that have saved within this many seconds, and may be running.

        Returns:
            The steps that were removed.
        """
        if not isinstance(older_than, numbers.Real) or not older_than >= 0:
            raise ValueError(f"older_than must be a number of seconds; got {older_than!r}.")
        return records.prune(self._root, older_than)

    def _stored_results(self, path: str, identity: dict[str, str]) -> Results | None:
        """None if there are none, or they are from another model or other values of the data."""
        with _warning_if_unusable(path):
            record = _matching_record(path, identity)
            if "values" in record:
                if self._values is None:
                    self._values = int(metric_runner.digest_of(self._dataset)[1])
                _check_same_batches(record["values"] == self._values)
            return record.get("results")
        return None

    def _run(
        self, model: keras.Model, world: World, folder: str, identity: Any, is_chief: bool
    ) -> Results:
        # The runner is kept, so that evaluating after each epoch traces the model only once.
        constants = identity["vocabularies"], digests.of_statistics(model)
        is_current = constants == self._traced_with
        if self._runner is None or self._runner.model is not model or not is_current:
            self._runner = MetricRunner(model, self._metrics, self._dataset, world)
            self._traced_with = constants
        runner, path = self._runner, os.path.join(folder, records.STATE)
        check_lengths(world, int(self._dataset.cardinality()))  # Negative if it is unknown.
        progress, batches = self._resume(runner, path, identity)
        if is_chief and not progress.batches:  # To fail early if the folder cannot be written.
            records.write(path, identity | records.encode(progress))
        for batch in batches:
            runner.advance(progress, batch)
            if is_chief and progress.batches % self._save_every == 0:
                records.write(path, identity | records.encode(progress))
        if not progress.batches:
            raise ValueError(
                "dataset has no batches. If it reads a generator, that may be used up."
            )
        self._values = int(progress.digest[1])
        if len(set(allgather([self._values]).numpy())) > 1:
            refuse_different_batches()
        return runner.results(progress)

    def _resume(
        self, runner: MetricRunner, path: str, identity: Any
    ) -> tuple[Progress, Iterator[Any]]:
        """The saved progress and the batches that remain, or else a fresh start.

        It reads the data set up to the saved position, and checks that the batches are the same.
        Restoring a checkpoint of the iterator would be quicker, but could not be checked.
        """
        with _warning_if_unusable(path):
            if record := _matching_record(path, identity):
                skipped, batches = runner.start(), iter(self._dataset)
                saved = records.decode(record, skipped)
                for batch in itertools.islice(batches, saved.batches):
                    runner.skip(skipped, batch)
                known = len(saved.digest)  # A file may have only the first of the two.
                same_digest = all(skipped.digest[:known] == saved.digest)
                _check_same_batches(skipped.batches == saved.batches and same_digest)
                return Progress(saved.batches, skipped.digest, saved.state), batches
        return runner.start(), iter(self._dataset)


def _matching_record(path: str, identity: dict[str, str]) -> dict[str, Any]:
    """The chief's record at `path`, which must have the digests in `identity`. No file gives {}."""
    text = from_chief(records.read(path) if current_world().worker == 0 else "")
    if not text:
        return {}
    record = records.parse(path, text)
    record.setdefault("vocabularies", identity["vocabularies"])  # A file may lack this one.
    # All workers must make the same decision, even if only one of them has other weights or data.
    matches = allgather([[record.get(key) == identity[key] for key in _MISMATCHES]]).numpy().all(0)
    for match, other in zip(matches, _MISMATCHES.values(), strict=True):
        if not match:
            raise records.UnusableError(f"is from {other}")
    return record


def _check_same_batches(on_this_worker: bool) -> None:
    if not all(allgather([on_this_worker])):
        raise records.UnusableError("is from other batches, or another order of them")


@contextlib.contextmanager
def _warning_if_unusable(path: str) -> Iterator[None]:
    """Ends the block with a warning if the file turns out to be of no use."""
    try:
        yield
    except records.UnusableError as reason:
        warnings.warn(f"{path} {reason}, so the evaluation starts afresh.", stacklevel=1)


def _write_summaries(folder: str, step: int, results: Results) -> None:
    # Not tf.summary.scalar, which needs TensorBoard to be installed.
    summary = tf.compat.v1.Summary()
    for name, result in results.items():
        values = keras.tree.flatten(result)
        for i, value in enumerate(values):
            summary.value.add(tag=name if len(values) == 1 else f"{name}/{i}", simple_value=value)
    writer = tf.summary.create_file_writer(folder)
    with writer.as_default(), tf.summary.record_if(True):
        tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)
    writer.close()


def _world_of(model: Any) -> World:
    if not isinstance(model, keras.Model) or not model.built:
        raise ValueError(f"model must be a built Keras model; got {model!r}. Call it on a batch.")
    return world_of_variables(model.weights)


def _check_dataset(dataset: Any) -> None:
    if not isinstance(dataset, tf.data.Dataset):
        raise ValueError(
            f"dataset must be a tf.data.Dataset; got {type(dataset).__name__}. For arrays, pass "
            "tf.data.Dataset.from_tensor_slices((x, y)).batch(128). Do not distribute it."
        )
    if not isinstance(dataset.element_spec, tuple) or len(dataset.element_spec) not in (2, 3):
        raise ValueError(
            f"dataset must give (x, y) or (x, y, sample_weight); it gives {dataset.element_spec}."
        )
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("dataset never ends. Drop its repeat(), or add take(n).")


def _as_count(value: Any, name: str, least: int) -> int:
    """An integer from `least` up, which may be given as a scalar variable, tensor or array."""
    number = value.numpy() if hasattr(value, "numpy") else value
    number = number.item() if getattr(number, "shape", None) == () else number
    return arguments.integer(name, number, least)
