"""TensorBoard histograms of the clusters."""

import os
from typing import Any

import keras
import tensorflow as tf

from weightbook import _stacking
from weightbook._base import arguments


class ClusteringSummaries(keras.callbacks.TensorBoard):
    """The TensorBoard callback, with histograms of each codebook under `clustering/`.

    >>> import glob
    >>> clustered = wb.cluster_weights(model, 4)
    >>> clustered.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    >>> history = clustered.fit(x, y, callbacks=[wb.clustering.ClusteringSummaries()], verbose=0)
    >>> (events,) = glob.glob("logs/events.*")
    >>> b"clustering/hidden/kernel/centroids" in open(events, "rb").read()
    True

    Args:
        log_dir: Where to write.
        cluster_update_freq: `"epoch"`, `"batch"`, or a number of batches.
        **kwargs: The arguments of `keras.callbacks.TensorBoard`.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        cluster_update_freq: str | int = "epoch",
        **kwargs: Any,
    ) -> None:
        every = 1 if cluster_update_freq == "batch" else cluster_update_freq
        if every != "epoch" and not (isinstance(every, int) and every > 0):
            raise ValueError(
                f"cluster_update_freq must be 'epoch', 'batch' or a count above 0; got {every!r}."
            )
        super().__init__(log_dir=arguments.log_dir(log_dir), **kwargs)
        self.cluster_update_freq = every
        self._earlier_batches = self._batches = 0
        self._clustering_writer: Any = None

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._clustering_writer = tf.summary.create_file_writer(self.log_dir)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(batch, logs)
        # With steps_per_execution, several batches end at once.
        before, self._batches = self._batches, self._earlier_batches + batch + 1
        every = self.cluster_update_freq
        if isinstance(every, int) and self._batches // every > before // every:
            self._write_histograms()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        self._earlier_batches = self._batches
        if self.cluster_update_freq == "epoch":
            self._write_histograms()

    def on_train_end(self, logs: Any = None) -> None:
        super().on_train_end(logs)
        self._clustering_writer.close()

    def _write_histograms(self) -> None:
        with self._clustering_writer.as_default(self._batches), tf.summary.record_if(True):
            for key, codebook in _stacking.codebooks(self.model).items():
                tf.summary.histogram(f"clustering/{key}/centroids", codebook.centroids)
                tf.summary.histogram(f"clustering/{key}/indices", codebook.indices)
                tf.summary.histogram(f"clustering/{key}/values", codebook.dense())
        self._clustering_writer.flush()
