"""Gives all replicas the same logs, so that every worker's callbacks make the same decisions."""

import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook.distribute._cluster.world import known_world
from weightbook.distribute._training.shares import Share

# Only this many label values are hashed, so that the check stays cheap for any size of batch.
_HASHED_LABELS = 1024


def average(logs: Any, share: Share, global_batch: Any) -> Any:
    """The mean of the replicas' logs, weighted by their numbers of examples.

    Unless `global_batch` is None, the same small message checks that all workers read that batch.
    """
    values = [tf.convert_to_tensor(value) for value in tf.nest.flatten(logs)]
    floats = [value for value in values if value.dtype.is_floating]
    weight, own_hash = share.fraction, _hash_of_labels(global_batch)
    vectors = [tf.reshape(tf.cast(value, tf.float32), [-1]) for value in floats]
    vectors = [*(tf.math.multiply_no_nan(vector, weight) for vector in vectors), own_hash[None]]
    context = tf.distribute.get_replica_context()
    message = context.all_reduce("sum", tf.concat(vectors, 0))
    *sums, hash_sum = tf.split(message, list(map(tf.size, vectors)))

    checks = []
    if global_batch is not None:  # Only then, because on a GPU a branch waits for the host.
        differs = hash_sum[0] != own_hash * context.num_replicas_in_sync
        checks = [tf.cond(differs, lambda: tf.numpy_function(_warn, [], tf.bool), lambda: differs)]
    with tf.control_dependencies(checks):
        means = (
            tf.cast(tf.reshape(s, tf.shape(x)), x.dtype) for s, x in zip(sums, floats, strict=True)
        )
        values = [next(means) if value.dtype.is_floating else value for value in values]
    return tf.nest.pack_sequence_as(logs, values)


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


def _hash_of_labels(batch: Any) -> tf.Tensor:
    """One byte as a float, so that its sum is exact. Random augmentation leaves labels alone."""
    _, labels, _ = keras.utils.unpack_x_y_sample_weight(batch)
    dense = [x for x in tf.nest.flatten(labels) if isinstance(x, tf.Tensor) and x.shape.rank]
    if not dense:
        return tf.zeros([])
    with tf.device(known_world().host):  # A GPU would be sent all the labels.
        first_labels = tf.reshape(dense[0], [1, -1])[:, :_HASHED_LABELS]
        return tf.cast(tf.fingerprint(first_labels)[0, 0], tf.float32)


def _warn() -> bool:
    warnings.warn(
        "The workers read different batches, and each uses only its share of its own. Give "
        "`shuffle` one seed on all of them. To give each its own data, pass a data set from "
        "strategy.distribute_datasets_from_function.",
        stacklevel=1,
    )
    return True  # tf.numpy_function needs a result.
