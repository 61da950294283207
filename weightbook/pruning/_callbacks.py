"""The callbacks of tfmot's pruning."""

import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model, _transforms
from weightbook._base import arguments
from weightbook._transforms import substitution


class UpdatePruningStep(keras.callbacks.Callback):
    """Does nothing. tfmot needs it in each `fit`, and here a pruned model counts its own steps.

    >>> pruned = wb.pruning.prune_low_magnitude(model)
    >>> pruned.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    >>> history = pruned.fit(x, y, callbacks=[wb.pruning.UpdatePruningStep()], verbose=0)
    """

    def on_epoch_end(self, batch: Any = None, logs: Any = None, *, epoch: Any = None) -> None:
        """tfmot calls the epoch `batch`, and its guide's loop passes that by name."""


class PruningSummaries(keras.callbacks.TensorBoard):
    """The TensorBoard callback, with each weight's sparsity and threshold under `pruning/`.

    >>> import glob
    >>> pruned = wb.pruning.prune_low_magnitude(model)
    >>> pruned.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    >>> history = pruned.fit(x, y, callbacks=[wb.pruning.PruningSummaries("logs")], verbose=0)
    >>> (events,) = glob.glob("logs/metrics/events.*")
    >>> b"pruning/hidden/kernel/sparsity" in open(events, "rb").read()
    True

    They are written after each epoch. The threshold is the smallest magnitude that is left.

    Args:
        log_dir: Where to write.
        update_freq: As in `keras.callbacks.TensorBoard`, for the losses and metrics.
        **kwargs: Its other arguments.
    """

    def __init__(
        self, log_dir: str | os.PathLike[str], update_freq: str | int = "epoch", **kwargs: Any
    ) -> None:
        super().__init__(log_dir=arguments.log_dir(log_dir), update_freq=update_freq, **kwargs)
        self._pruning_writer: Any = None

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._pruning_writer = tf.summary.create_file_writer(os.path.join(self.log_dir, "metrics"))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        step = int(self.model.optimizer.iterations.numpy())
        with self._pruning_writer.as_default(step), tf.summary.record_if(True):
            for weight in filter(_transforms.is_pruned, _model.weights(self.model)):
                sizes = np.abs(np.asarray(substitution.top_of(weight).final_values(), np.float32))
                tf.summary.scalar(f"pruning/{weight.key}/sparsity", np.mean(sizes == 0))
                least = sizes.min(where=sizes > 0, initial=sizes.max())
                tf.summary.scalar(f"pruning/{weight.key}/threshold", least)
        self._pruning_writer.flush()

    def on_train_end(self, logs: Any = None) -> None:
        super().on_train_end(logs)
        self._pruning_writer.close()
