"""Gives all replicas the same logs, so that every worker's callbacks make the same decisions."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook.distribute._training.shares import Share


def average(logs: Any, share: Share) -> Any:
    """The mean of the replicas' logs, weighted by their numbers of examples, in one message."""
    values = [tf.convert_to_tensor(value) for value in tf.nest.flatten(logs)]
    if not (floats := [value for value in values if value.dtype.is_floating]):
        return logs
    vectors = [tf.reshape(tf.cast(value, tf.float32), [-1]) for value in floats]
    weighted = tf.math.multiply_no_nan(tf.concat(vectors, 0), share.fraction)
    message = tf.distribute.get_replica_context().all_reduce("sum", weighted)
    sums = tf.split(message, list(map(tf.size, vectors)))
    means = (
        tf.cast(tf.reshape(s, tf.shape(x)), x.dtype) for s, x in zip(sums, floats, strict=True)
    )
    return tf.nest.pack_sequence_as(
        logs, [next(means) if x.dtype.is_floating else x for x in values]
    )


def from_metrics(model: keras.Model, logs: Any) -> Any:
    """Replaces the result of `train_on_batch` by that of the metrics' state over all replicas.

    The mean of the replicas' AUCs, for example, is not the AUC of the batch. Logs that a custom
    step made up in another form are returned as they are.
    """
    arrays = {name: np.asarray(value) for name, value in model.get_metrics_result().items()}
    results = {name: value if value.ndim else float(value) for name, value in arrays.items()}
    if isinstance(logs, dict):
        return results if results.keys() == logs.keys() else logs
    return list(results.values()) if isinstance(logs, list) and len(logs) == len(results) else logs
