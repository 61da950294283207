"""When to evaluate: after epochs of `fit`, or as checkpoints appear in a folder."""

import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from weightbook.distribute._cluster.world import as_seconds
from weightbook.distribute._collectives.transfer import allgather, broadcast, from_chief
from weightbook.distribute._evaluation import records

# How often `follow` looks for a new checkpoint. Each look reads only one small file.
_POLL_SECONDS = 1.0


class EvaluationCallback(keras.callbacks.Callback):
    """What `CheckpointedEvaluator.callback` returns."""

    def __init__(self, evaluate: Callable[..., Any], root: str, name: str, every: int) -> None:
        super().__init__()
        self._evaluate, self._root = evaluate, root
        self._name, self._every, self._has_trained = name, every, False

    def on_train_begin(self, logs: Any = None) -> None:
        self._has_trained = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch and epoch % self._every == 0:
            self._finish_interrupted()
        self._has_trained = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if (epoch + 1) % self._every == 0:
            results = self._evaluate(self.model, self._step())
            if logs is not None:
                logs.update({f"{self._name}_{name}": value for name, value in results.items()})

    def on_train_end(self, logs: Any = None) -> None:
        self._finish_interrupted()

    def _step(self) -> int:
        return int(tf.convert_to_tensor(self.model.optimizer.iterations))

    def _finish_interrupted(self) -> None:
        """A `fit` that is restored from a backup skips the epoch whose evaluation was killed."""
        step = self._step()
        results = os.path.join(records.folder_of(self._root, step), records.RESULTS)
        if step and not self._has_trained and not broadcast(tf.io.gfile.exists(results), 0):
            self._evaluate(self.model, step)


def restore_checkpoints(
    checkpoint: tf.train.Checkpoint, directory: str, timeout: float | None, adapted: list[Any]
) -> Iterator[int]:
    """Restores each of a manager's checkpoints, oldest first, and then yields its number.

    `adapted` are the layers for which a checkpoint must have `vocabularies`.
    """
    # A timeout of 0 takes only the checkpoints that are already there.
    patience = float("inf") if timeout is None else timeout and as_seconds(timeout, "timeout")
    seen: set[str] = set()
    since = time.monotonic()
    while True:
        # The chief decides, so that all workers evaluate the same checkpoints.
        is_late = bool(time.monotonic() - since >= patience)
        paths, timed_out = from_chief((_checkpoint_paths(directory), is_late))
        path = next((path for path in paths if path not in seen), None)
        if path is None and timed_out:
            return
        if path is None:
            time.sleep(_POLL_SECONDS)
            continue
        seen.add(path)
        if all(allgather([_restore(checkpoint, path, adapted)])):
            yield _number(path)
        since = time.monotonic()


def _checkpoint_paths(directory: str) -> list[str]:
    state = tf.train.get_checkpoint_state(directory)
    return list(state.all_model_checkpoint_paths) if state else []


def _number(path: str) -> int:
    if found := re.search(r"-(\d+)$", path):
        return int(found[1])
    raise ValueError(f"{path} has no number at its end. Save with a tf.train.CheckpointManager.")


def _restore(checkpoint: tf.train.Checkpoint, path: str, adapted: list[Any]) -> bool:
    """Returns whether it still existed. The manager may delete an old one at any moment."""
    try:
        names = (name for name, _ in tf.train.list_variables(path))
        if is_whole := not adapted or any(name.startswith("vocabularies/") for name in names):
            checkpoint.read(path).expect_partial().assert_existing_objects_matched()
    except (tf.errors.OpError, AssertionError, ValueError) as error:
        if not tf.io.gfile.exists(f"{path}.index"):
            return False
        raise ValueError(
            f"{path} is damaged or does not fit the model. Pass as checkpoint a "
            f"tf.train.Checkpoint with the names that the trainer's has. {str(error)[:300]}"
        ) from error
    if not is_whole:
        raise ValueError(
            f"{path} does not hold the vocabulary or bins of {adapted[0].name}. Add vocabularies="
            "weightbook.distribute.Vocabularies(model) to the trainer's tf.train.Checkpoint. Or, "
            "if this model has the trainer's, pass checkpoint=tf.train.Checkpoint(model=model)."
        )
    return True
