"""The private names by which a strategy's replicas act alone, and its data sets are read."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks  # noqa: TID251

from weightbook._compat import wrapping
from weightbook._compat.keras_training import overriding


def updating_own_copy(strategy: tf.distribute.Strategy) -> contextlib.AbstractContextManager[None]:
    """Has each replica update its own copy of a variable, without waiting for the others."""
    wrapping.attribute(strategy.extended, "_use_merge_call")
    return overriding(strategy.extended, "_use_merge_call", lambda: False)


def source_of(dataset: tf.distribute.DistributedDataset) -> tf.data.Dataset | None:
    """What `experimental_distribute_dataset` was given. None for a data set from a function."""
    return getattr(dataset, "_original_dataset", None)


@contextlib.contextmanager
def replacing_results(replace: Callable[[tf.Tensor], tf.Tensor]) -> Iterator[None]:
    """Whoever adds an op to the current graph gets `replace(result)` for each of its results."""
    traced = tf.compat.v1.get_default_graph()

    def callback(kind: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, **more: Any) -> Any:
        return list(map(replace, outputs)) if more.get("graph") is traced else None

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)
