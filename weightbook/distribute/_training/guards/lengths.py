"""Makes sure that all workers take the same number of steps, so that none waits for the others."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from weightbook._compat import keras_training
from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives.rows import of_each_worker
from weightbook.distribute._training.guards import pipelines


def check_lengths(world: World, batches: int | None) -> None:
    """Refuses data of different lengths."""
    lengths = _all_lengths(world, -1 if batches is None else batches)
    if min(lengths) >= 0 and len(set(lengths)) > 1:
        raise ValueError(
            f"The workers' data have different numbers of batches: {lengths}. Every worker must "
            "read all the batches, so do not shard the data yourself. To give each its own data, "
            "pass a data set from strategy.distribute_datasets_from_function."
        )


def padding_to_longest(
    world: World, arguments: Iterable[Any]
) -> Iterator[contextlib.AbstractContextManager[None]]:
    """Overrides with which Keras reads each distributed data set until every worker's has ended.

    TensorFlow gives empty batches to a worker that has run out, but Keras would stop before them.
    """
    for data in arguments:
        if isinstance(data, tf.distribute.DistributedDataset):
            if world.workers > 1:
                pipelines.check_not_sharded_twice(world, data)
            lengths = _all_lengths(world, int(data.cardinality))
            if min(lengths) >= 0:
                yield keras_training.overriding_length(data, max(lengths))


def _all_lengths(world: World, own: int) -> list[int]:
    """Each worker's number of batches, which is negative if it is unknown or infinite."""
    return [own] if world.workers == 1 else of_each_worker(world, own).tolist()
