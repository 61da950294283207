"""Keras's callbacks that write files, for workers that share a file system."""

import json
import os
from collections.abc import Sequence
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from weightbook._base import files
from weightbook.distribute import _chief, _collectives, _world

# ModelCheckpoint needs no entry, since it calls the model's `save`.
_CHIEF_ONLY = keras.callbacks.CSVLogger, keras.callbacks.TensorBoard, keras.callbacks.RemoteMonitor
_POSITION = "weightbook_position"


def for_worker(world: _world.World, callbacks: Sequence[Any]) -> list[Any]:
    return [
        _Backup(callback) if type(callback) is keras.callbacks.BackupAndRestore else callback
        for callback in callbacks
        if not (world.worker and isinstance(callback, _CHIEF_ONLY))
    ]


class _Backup(keras.callbacks.Callback):
    """BackupAndRestore with the same files, which the chief alone writes, atomically."""

    def __init__(self, stock: keras.callbacks.BackupAndRestore) -> None:
        super().__init__()
        self._stock, self._weights = stock, os.path.join(stock.backup_dir, "latest.weights.h5")
        self._epoch = self._batches = self._last_batch = 0

    def on_train_begin(self, logs: Any = None) -> None:
        found = tf.io.gfile.exists(self._weights)
        if found and _world.current().worker == 0:
            _copy_position(self._weights)
        if len(set(_collectives.allgather(np.array([found])).numpy())) > 1:
            raise ValueError(
                f"Only some workers find {self._weights}. Give a folder that all share."
            )
        self._stock.set_model(self.model)
        self._stock.on_train_begin(logs)
        _collectives.barrier()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._last_batch = epoch, -1

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += batch - self._last_batch
        self._last_batch = batch
        if self._stock.save_freq != "epoch" and self._batches >= self._stock.save_freq:
            self._batches = 0
            self._save({"epoch": self._epoch, "batch": batch})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._stock.save_freq == "epoch":
            self._save({"epoch": epoch + 1, "batch": 0})

    def on_train_end(self, logs: Any = None) -> None:
        if _world.current().worker == 0:
            self._stock.on_train_end(logs)
        _collectives.barrier()

    def _save(self, position: dict[str, int]) -> None:
        def save(path: str) -> None:
            with files.staging(path) as staged:
                named = f"{staged}.weights.h5"
                type(self.model).save_weights(self.model, named)
                with h5py.File(named, "a") as weights:
                    weights.attrs[_POSITION] = json.dumps(position)
                files.move_file(named, path)
            _copy_position(path)

        _chief.write(_world.current(), self._weights, save)


def _copy_position(path: str) -> None:
    """Puts the epoch where Keras looks. Its first place is the weights' file, so they agree."""
    with files.readable(path) as local, h5py.File(local) as weights:
        position = weights.attrs.get(_POSITION)
    if position:
        beside = os.path.join(os.path.dirname(path), "training_metadata.json")
        files.write_bytes(beside, position.encode())
