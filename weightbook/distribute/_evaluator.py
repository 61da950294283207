"""An evaluation that survives being killed."""

import itertools
import numbers
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from weightbook._base import files
from weightbook.distribute import (
    _collectives,
    _following,
    _identity,
    _records,
    _replica_local,
    _wire,
    _world,
)
from weightbook.distribute._scoring import Progress, Results, Scorer

_DIFFERENCES = {"weights": "other weights", "metrics": "other metrics", "data": "another data set"}


class CheckpointedEvaluator:
    """Evaluates a model on a long data set, and after a kill goes on from where it last saved.

    Args:
        dataset: A finite `tf.data.Dataset` of batches `(x, y)` or `(x, y, sample_weight)`, in
            the same order on every pass and every worker.
        metrics: As for `compile`. Their own state is neither read nor changed.
        directory: Holds `NAME/step_N/` for each step, and TensorBoard's files in `NAME/`.
        save_every: The number of batches between two saves, and so the most that are repeated.
        name: Tells evaluations apart that share a directory.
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
        self._described = _identity.of_task(metrics, dataset)
        self._scorer: Scorer | None = None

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
        folder = _records.folder_of(self._root, step)
        identity = {"weights": _identity.of_weights(model), **self._described}
        is_chief = max(world.worker, _world.known().worker) == 0
        with _world.entered(world), _wire.reporting_lost_workers(world):
            stored = _stored(os.path.join(folder, _records.RESULTS), identity)
            if stored is None:
                stored = {"results": self._run(model, world, folder, identity, is_chief)}
                if is_chief:
                    _write_summaries(self._root, step, stored["results"])
                    _records.write(os.path.join(folder, _records.RESULTS), identity | stored)
            if is_chief:
                _records.tidy(folder)
            _collectives.barrier()
        return stored["results"]

    def callback(self, every: int = 1) -> keras.callbacks.Callback:
        """A callback for `fit` that evaluates after every so many epochs.

        The step is the optimizer's. Each result joins the epoch's logs as `NAME_METRIC`.
        """

        def is_unfinished(step: int) -> bool:
            folder = _records.folder_of(self._root, step)
            return not tf.io.gfile.exists(os.path.join(folder, _records.RESULTS))

        every = _as_count(every, "every", 1)
        return _following.Callback(self.evaluate, is_unfinished, self._name, every)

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
            checkpoint: What to restore. By default `tf.train.Checkpoint(model=model)`.
            until: Returns once a checkpoint with this number, or a later one, is evaluated.
            timeout: Returns after this many seconds without a new checkpoint.

        Returns:
            The results by step.
        """
        until = None if until is None else _as_count(until, "until", 0)
        path, world = files.as_path(directory, "directory"), _world_of(model)
        results = {}
        with _world.entered(world):
            checkpoint = checkpoint or tf.train.Checkpoint(model=model)
            for step in _following.restored_steps(checkpoint, path, timeout):
                results[step] = self.evaluate(model, step)
                if until is not None and step >= until:
                    break
        return results

    def prune(self, older_than: float = 3600) -> list[int]:
        """Removes this name's unfinished evaluations, and keeps every result.

        Args:
            older_than: Spares those that have saved within this many seconds.

        Returns:
            The steps that were removed.
        """
        if not isinstance(older_than, numbers.Real) or not older_than >= 0:
            raise ValueError(f"older_than must be a number of seconds; got {older_than!r}.")
        return _records.prune(self._root, older_than)

    def _run(
        self, model: keras.Model, world: _world.World, folder: str, identity: Any, is_chief: bool
    ) -> Results:
        if self._scorer is None or self._scorer.model is not model:
            self._scorer = Scorer(model, self._metrics, self._dataset, world)
        scorer, path = self._scorer, os.path.join(folder, _records.STATE)
        progress, batches = self._resume(scorer, path, identity)
        if is_chief and not progress.batches:  # Fails now if the folder cannot be written.
            _records.write(path, identity | _records.encode(progress))
        for batch in batches:
            scorer.advance(progress, batch)
            if is_chief and progress.batches % self._save_every == 0:
                _records.write(path, identity | _records.encode(progress))
        if not progress.batches:
            raise ValueError(
                "dataset has no batches. If it reads a generator, that may be used up."
            )
        return scorer.results(progress)

    def _resume(self, scorer: Scorer, path: str, identity: Any) -> tuple[Progress, Iterator[Any]]:
        """Reads up to the saved position. An iterator's own checkpoint could not be verified."""
        passed, record = scorer.start(), _stored(path, identity)
        try:
            saved = None if record is None else _records.decode(record, passed)
        except _records.DamagedError:
            saved = _start_afresh(path, "is damaged")
        if saved is not None:
            batches = iter(self._dataset)
            for batch in itertools.islice(batches, saved.batches):
                scorer.pass_over(passed, batch)
            same = (passed.batches, int(passed.digest)) == (saved.batches, int(saved.digest))
            if all(_collectives.allgather([same])):
                return saved, batches
            _start_afresh(path, "is from other batches, or another order of them")
        return scorer.start(), iter(self._dataset)


def _stored(path: str, identity: dict[str, str]) -> dict[str, Any] | None:
    """The chief's record at `path`, if it is whole and belongs to this evaluation."""
    text = _collectives.broadcast_text("" if _world.current().worker else _records.read(path))
    try:
        record = _records.parse(path, text) if text else None
    except _records.DamagedError:
        return _start_afresh(path, "is damaged")
    for key, other in _DIFFERENCES.items():
        if record is not None and not all(
            _collectives.allgather([record.get(key) == identity[key]])
        ):
            return _start_afresh(path, f"is from {other}")
    return record


def _start_afresh(path: str, reason: str) -> Any:
    warnings.warn(f"{path} {reason}, so the evaluation starts afresh.", stacklevel=2)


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


def _world_of(model: Any) -> _world.World:
    if not isinstance(model, keras.Model) or not model.built:
        raise ValueError(f"model must be a built Keras model; got {model!r}. Call it on a batch.")
    return _world.of(_replica_local.strategy_of(model.weights))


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
    number = value.numpy() if hasattr(value, "numpy") else value
    number = number.item() if getattr(number, "shape", None) == () else number
    if not isinstance(number, int) or isinstance(number, bool) or number < least:
        raise ValueError(f"{name} must be an integer from {least} up; got {value!r}.")
    return number
