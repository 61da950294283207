"""Writes and reads named tensors in TensorFlow's checkpoint format, without any objects.

A failure is raised as TensorFlow's `OpError`. The caller knows what to tell the user.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf


def save_tensors(prefix: str, tensors: Mapping[str, Any]) -> None:
    """Writes one data file and its index."""
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=[tf.convert_to_tensor(tensor) for tensor in tensors.values()],
    )


def merge(parts: Sequence[str], prefix: str) -> None:
    """Joins what `save_tensors` wrote into one checkpoint. The data files are renamed, not read."""
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
    )


def load_tensor(prefix: str | tf.Tensor, name: str | tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Reads one tensor. This also works in a graph, and for types that NumPy does not have."""
    (tensor,) = tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=[name], shape_and_slices=[""], dtypes=[dtype]
    )
    return tensor
