"""Splits a global batch into a share for each replica, and joins the replicas' outputs again."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from weightbook._base.batches import slice_batch
from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives.collective_ops import as_tensor
from weightbook.distribute._collectives.rows import gather_rows


@dataclasses.dataclass(frozen=True)
class Share:
    """One replica's part of a global batch.

    Attributes:
        data: The replica's examples. If it has none, this may hold a filler example.
        count: How many examples the replica has. A filler is not counted.
        total: How many examples the global batch has.
    """

    data: Any
    count: tf.Tensor
    total: tf.Tensor

    @property
    def fraction(self) -> tf.Tensor:
        return tf.cast(self.count / tf.maximum(self.total, 1), tf.float32)


@dataclasses.dataclass
class ReplicaStep:
    """The state of one replica during a training or test step.

    Attributes:
        examples: How many examples the replica has, as a float.
        weight: That number relative to an equal share. It corrects the factor 1 / replicas that
            Keras gives every replica's loss.
        gradients_are_weighted: Whether `weight` has already been applied, by way of the loss.
    """

    examples: tf.Tensor
    weight: tf.Tensor
    gradients_are_weighted: bool = False


def is_split(batch: Any) -> bool:
    """Whether the batch is from a distributed data set, and so has a part for each replica."""
    return any(isinstance(x, tf.distribute.DistributedValues) for x in tf.nest.flatten(batch))


def run_on_shares(
    world: World, function: Callable[[Share], Any], batch: Any, use_filler: bool = True
) -> tuple[Any, ...]:
    """Calls `function` on each of this worker's replicas, and returns their results.

    Args:
        world: The replicas.
        function: What each of them does with its share.
        batch: The global batch, or a batch of a distributed data set.
        use_filler: If the batch has fewer examples than there are replicas, whether a replica with
            none borrows one from another. Many layers fail on an empty batch.
    """
    already_split = is_split(batch)

    def on_replica(data: Any) -> Any:
        if already_split:
            length = _length(data := _as_tensors(data))
            context = tf.distribute.get_replica_context()
            total = context.all_reduce("sum", tf.cast(length, tf.float32))
            return function(Share(data, length, tf.cast(total, length.dtype)))
        with tf.device(world.host):  # So that a GPU is sent only its own share.
            length = _length(data := _as_tensors(data))
            start, end = (length * rank // world.size for rank in (world.rank, world.rank + 1))
            count = end - start
            end = tf.maximum(end, start + 1) if use_filler else end
            share = Share(slice_batch(data, start, end), count, length)
        return function(share)

    assert world.strategy is not None
    results = world.strategy.run(tf.autograph.experimental.do_not_convert(on_replica), (batch,))
    return world.strategy.experimental_local_results(results)


def run_and_join(world: World, function: Callable[[Any], Any], batch: Any) -> Any:
    """What `function(batch)` gives on one device, with each replica computing its share."""

    def on_replica(share: Share) -> Any:
        def own_rows(output: Any) -> Any:
            """Drops the filler's output. A scalar becomes one row, as in Keras's `predict`."""
            return slice_batch(output, 0, share.count) if output.shape.rank else output[None]

        return _map(own_rows, function(share.data))

    outputs = _map(_concat, *run_on_shares(world, on_replica, batch))
    if world.workers == 1:
        return outputs
    return _map(lambda rows: _gather(world.of_workers, rows), outputs)


def _map(function: Callable[..., Any], *structures: Any) -> Any:
    """`keras.tree.map_structure` that leaves None alone."""
    return keras.tree.map_structure(
        lambda *xs: None if xs[0] is None else function(*xs), *structures
    )


def _as_tensors(batch: Any) -> Any:
    return _map(lambda x: x if tf.is_tensor(x) else keras.ops.convert_to_tensor(x), batch)


def _length(batch: Any) -> tf.Tensor:
    first = next(x for x in keras.tree.flatten(batch) if x is not None and x.shape.rank != 0)
    return first.nrows(tf.int32) if isinstance(first, tf.RaggedTensor) else tf.shape(first)[0]


def _concat(*parts: Any) -> Any:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts))
    return tf.concat(list(parts), 0)


def _gather(workers: World, tensor: Any) -> Any:
    """`gather_rows` for ragged and sparse tensors too."""
    if isinstance(tensor, tf.RaggedTensor):
        values, lengths = (_gather(workers, x) for x in (tensor.values, tensor.row_lengths()))
        return tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
    if isinstance(tensor, tf.SparseTensor):
        return tf.sparse.from_dense(_gather(workers, tf.sparse.to_dense(tensor)))
    return gather_rows(workers, as_tensor(tensor, "predict on workers"))[0]
