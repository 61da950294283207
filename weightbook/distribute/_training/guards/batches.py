"""Notices workers that read different batches, of which each would use only its own share."""

import dataclasses
import functools
import math
import zlib
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

# About this many values of each array are hashed, so that any size of batch takes microseconds.
_SAMPLED_VALUES = 256


@dataclasses.dataclass
class BatchDigest:
    """Hashes of the batches that this worker has read since the last comparison."""

    inputs: int = 0
    labels: int = 0
    has_labels: bool = False

    def add(self, batch: Any) -> None:
        """This runs in every step, and so avoids even `tf.nest` for the usual batch."""
        inputs, labels, weights = keras.utils.unpack_x_y_sample_weight(batch)
        self.inputs = _hash(inputs, self.inputs)
        self.labels = _hash(weights, _hash(labels, self.labels))
        self.has_labels = labels is not None

    def take(self) -> list[int]:
        hashes, self.inputs, self.labels = [self.inputs, self.labels], 0, 0
        return hashes


def refuse_different_batches() -> NoReturn:
    raise ValueError(
        "The workers read different batches, and each uses only its share of its own, so examples "
        "would be left out. Do not shard the data yourself. If it is shuffled or augmented at "
        "random, call keras.utils.set_random_seed with one seed on all workers. To give each its "
        "own data, pass a data set from strategy.distribute_datasets_from_function, or use "
        "weightbook.horovod."
    )


def _hash(value: Any, start: int) -> int:
    if isinstance(value, tf.Tensor | np.ndarray):
        return zlib.crc32(_sample(value), start)
    # In a distributed data set, the workers' parts are meant to differ.
    if value is None or isinstance(value, tf.distribute.DistributedValues):
        return start
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        return _hash(tf.nest.flatten(value, expand_composites=True), start)
    if tf.nest.is_nested(value):
        return functools.reduce(lambda total, x: _hash(x, total), tf.nest.flatten(value), start)
    return zlib.crc32(_sample(value), start) if np.isscalar(value) else start


def _sample(array: Any) -> bytes:
    if "GPU" in getattr(array, "backing_device", ""):  # Only the sample is copied to the host.
        array = tf.reshape(array, [-1])[:: _stride(array.shape.num_elements())]
    values = np.asarray(array).reshape(-1)  # For numbers on the CPU, this makes no copy.
    values = values[:: _stride(values.size)]
    return repr(values.tolist()).encode() if values.dtype == object else values.tobytes()


@functools.lru_cache
def _stride(size: int) -> int:
    """A step that shares no factor with the sizes, so that it does not stay in one column."""
    stride = max(1, size // _SAMPLED_VALUES)
    while math.gcd(stride, size) > 1 and size:
        stride += 1
    return stride
