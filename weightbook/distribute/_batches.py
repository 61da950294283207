"""Deals a global batch out to the replicas, and joins their outputs again."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from weightbook._base.batches import slice_batch
from weightbook.distribute import _collectives
from weightbook.distribute._world import World


@dataclasses.dataclass(frozen=True)
class Share:
    """A replica's part of a global batch.

    Attributes:
        data: Its examples. If it has none, this may hold one of another's, which must not count.
        count: How many examples are its own.
        total: How many the global batch has.
    """

    data: Any
    count: tf.Tensor
    total: tf.Tensor

    @property
    def fraction(self) -> tf.Tensor:
        return tf.cast(self.count / tf.maximum(self.total, 1), tf.float32)


def is_dealt_out(data: Any) -> bool:
    return any(isinstance(x, tf.distribute.DistributedValues) for x in tf.nest.flatten(data))


def run(
    world: World, step: Callable[[Share], Any], data: Any, dealt_out: bool, may_be_empty: bool
) -> Any:
    """Calls `step` on each of this worker's replicas.

    Args:
        world: The replicas.
        step: What each of them does.
        data: The global batch or, with `dealt_out`, what a distributed data set gave.
        dealt_out: Whether each replica already has examples of its own.
        may_be_empty: Whether a replica gets no example where there are too few. Many layers
            fail on that, so otherwise it gets one that does not count.
    """

    def on_replica(batch: Any) -> Any:
        batch = _map(_as_tensor, batch)
        length = _length(batch)
        if dealt_out:
            context = tf.distribute.get_replica_context()
            total = context.all_reduce("sum", tf.cast(length, tf.float32))
            return step(Share(batch, length, tf.cast(total, length.dtype)))
        start, end = (length * rank // world.size for rank in (world.rank, world.rank + 1))
        count = end - start
        end = end if may_be_empty else tf.maximum(end, start + 1)
        return step(Share(_map(lambda x: slice_batch(x, start, end), batch), count, length))

    assert world.strategy is not None
    return world.strategy.run(tf.autograph.experimental.do_not_convert(on_replica), (data,))


def joined(world: World, step: Callable[[Any], Any], data: Any, dealt_out: bool = False) -> Any:
    """What `step(data)` gives on one device, with each replica doing its share."""

    def on_replica(share: Share) -> Any:
        return _map(
            lambda x: slice_batch(x, 0, share.count) if x.shape.rank else x[None], step(share.data)
        )

    assert world.strategy is not None
    outputs = world.strategy.experimental_local_results(
        run(world, on_replica, data, dealt_out, False)
    )
    local = _map(lambda *parts: _concat(list(parts)), *outputs)
    if world.workers == 1:
        return local
    # These are the worker's rows. They must not stand for each of its replicas.
    return _map(lambda x: _gathered(world.of_workers, x), local)


def _map(function: Callable[..., Any], *structures: Any) -> Any:
    return keras.tree.map_structure(
        lambda *xs: None if xs[0] is None else function(*xs), *structures
    )


def _as_tensor(value: Any) -> Any:
    return value if tf.is_tensor(value) else keras.ops.convert_to_tensor(value)


def _length(batch: Any) -> tf.Tensor:
    first = next(x for x in keras.tree.flatten(batch) if x is not None and x.shape.rank != 0)
    return first.nrows(tf.int32) if isinstance(first, tf.RaggedTensor) else tf.shape(first)[0]


def _concat(parts: list[Any]) -> Any:
    return (
        tf.sparse.concat(0, parts) if isinstance(parts[0], tf.SparseTensor) else tf.concat(parts, 0)
    )


def _gathered(workers: World, tensor: Any) -> Any:
    if isinstance(tensor, tf.RaggedTensor):
        values, lengths = (_gathered(workers, x) for x in (tensor.values, tensor.row_lengths()))
        return tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
    if isinstance(tensor, tf.SparseTensor):
        return tf.sparse.from_dense(_gathered(workers, tf.sparse.to_dense(tensor)))
    rows = _collectives.as_tensor(tensor, "predict on workers")
    return _collectives.gather_rows(workers, rows)[0]
