"""Adapts Keras's callbacks that write files to workers that share a file system."""

import json
import os
from collections.abc import Sequence
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from weightbook._base import files
from weightbook._compat import keras_training
from weightbook.distribute._cluster import chief
from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives.transfer import allgather, barrier

# ModelCheckpoint is not among these, since it calls the model's `save`, which all workers may do.
_CHIEF_ONLY = keras.callbacks.CSVLogger, keras.callbacks.TensorBoard, keras.callbacks.RemoteMonitor
# The attribute of a backup's weights file that holds the epoch and the batch.
_POSITION = "weightbook_position"


def for_worker(world: World, callbacks: Sequence[Any]) -> list[Any]:
    """The callbacks that this worker runs in place of the user's."""
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.ModelCheckpoint):
            keras_training.before_each_save(callback, _create_folder_of)
    return [
        _Backup(world, callback) if type(callback) is keras.callbacks.BackupAndRestore else callback
        for callback in callbacks
        if world.worker == 0 or not isinstance(callback, _CHIEF_ONLY)
    ]


def _create_folder_of(path: str) -> None:
    """Keras would fail if another worker created it first. This allows for that."""
    tf.io.gfile.makedirs(os.path.dirname(path) or ".")


class _Backup(keras.callbacks.Callback):
    """BackupAndRestore with the same files, which only the chief writes, and writes atomically.

    Keras keeps the weights and the position in two files, which disagree after a kill between the
    two writes. So the position is stored in the weights' file, and copied from there to the other.
    """

    def __init__(self, world: World, original: keras.callbacks.BackupAndRestore) -> None:
        super().__init__()
        self._world, self._original = world, original
        self._weights_path = os.path.join(original.backup_dir, "latest.weights.h5")
        self._epoch = self._batches_since_save = self._last_batch = 0

    def on_train_begin(self, logs: Any = None) -> None:
        found = tf.io.gfile.exists(self._weights_path)
        if found and self._world.worker == 0:
            _copy_position(self._weights_path)
        if len(set(allgather(np.array([found])).numpy())) > 1:
            raise ValueError(
                f"Only some workers find {self._weights_path}. Give a folder that all share."
            )
        self._original.set_model(self.model)
        self._original.on_train_begin(logs)
        barrier()  # The chief must not replace the backup while another worker is reading it.

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._last_batch = epoch, -1

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # With steps_per_execution, several batches pass between two calls.
        self._batches_since_save += batch - self._last_batch
        self._last_batch, frequency = batch, self._original.save_freq
        if frequency != "epoch" and self._batches_since_save >= frequency:
            self._batches_since_save = 0
            self._save({"epoch": self._epoch, "batch": batch})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._original.save_freq == "epoch":
            self._save({"epoch": epoch + 1, "batch": 0})

    def on_train_end(self, logs: Any = None) -> None:
        if self._world.worker == 0:
            self._original.on_train_end(logs)  # This deletes the backup.
        barrier()

    def _save(self, position: dict[str, int]) -> None:
        def write(path: str) -> None:
            with files.replacing(path, suffix=".weights.h5") as staged:
                # The class's method, since the model's own would go through `chief.write` again.
                type(self.model).save_weights(self.model, staged)
                with h5py.File(staged, "a") as weights:
                    weights.attrs[_POSITION] = json.dumps(position)
            _copy_position(path)

        chief.write(self._world, self._weights_path, write)


def _copy_position(weights_path: str) -> None:
    """Copies the epoch and the batch from the weights' file to the file that Keras reads."""
    with files.readable(weights_path) as local, h5py.File(local) as weights:
        position = weights.attrs.get(_POSITION)
    if position:
        metadata_path = os.path.join(os.path.dirname(weights_path), "training_metadata.json")
        files.write_bytes(metadata_path, position.encode())
