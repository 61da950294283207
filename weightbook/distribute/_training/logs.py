"""Gives all replicas the same logs, so that every worker's callbacks make the same decisions."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._compat import keras_training
from weightbook.distribute._cluster import steps
from weightbook.distribute._training.coupling.sharing import Sharing


def average(logs: Any, sharing: Sharing) -> Any:
    """The mean of the replicas' logs, weighted by their numbers of examples, in one message."""
    step = steps.current()
    for name in (name for sort, name in sharing.unusual if sort == "log"):
        factor = tf.math.divide_no_nan(step.factor(sharing.of("log", name)), step.fraction)
        logs = {**logs, name: steps.scaled(logs[name], factor)}
    values = [tf.convert_to_tensor(value) for value in tf.nest.flatten(logs)]
    if not (floats := [value for value in values if value.dtype.is_floating]):
        return logs
    vectors = [tf.reshape(tf.cast(value, tf.float32), [-1]) for value in floats]
    weighted = tf.math.multiply_no_nan(tf.concat(vectors, 0), step.fraction)
    message = tf.distribute.get_replica_context().all_reduce("sum", weighted)
    sums = tf.split(message, list(map(tf.size, vectors)))
    means = (
        tf.cast(tf.reshape(s, tf.shape(x)), x.dtype) for s, x in zip(sums, floats, strict=True)
    )
    return tf.nest.pack_sequence_as(
        logs, [next(means) if x.dtype.is_floating else x for x in values]
    )


def with_exact_metrics(model: keras.Model, sharing: Sharing, logs: Any) -> Any:
    """Replaces each metric's result in a custom step's logs by that over all replicas."""
    metrics = keras_training.all_metrics(model)
    exact = {name: metrics[i].result() for name, i in sharing.logged_metrics.items()}
    for name, result in exact.items():
        results = result if isinstance(result, dict) else {name: result}
        logs = {key: value for key, value in logs.items() if key != name} | _as_python(results)
    return logs


def _as_python(results: dict[str, Any]) -> dict[str, Any]:
    arrays = {name: np.asarray(value) for name, value in results.items()}
    return {name: value if value.ndim else float(value) for name, value in arrays.items()}


def from_metrics(model: keras.Model, logs: Any) -> Any:
    """Replaces the result of `train_on_batch` by that of the metrics' state over all replicas.

    The mean of the replicas' AUCs, for example, is not the AUC of the batch. Logs that a custom
    step made up in another form are returned as they are.
    """
    results = _as_python(model.get_metrics_result())
    if isinstance(logs, dict):
        return results if results.keys() == logs.keys() else logs
    return list(results.values()) if isinstance(logs, list) and len(logs) == len(results) else logs
