"""Splits a global batch into a share for each replica, and joins the replicas' outputs again."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook._base.batches import slice_batch
from weightbook._compat import keras_training
from weightbook.distribute._cluster import steps
from weightbook.distribute._cluster.world import World, current_world
from weightbook.distribute._collectives.collective_ops import as_tensor
from weightbook.distribute._collectives.transfer import allgather_in

_BYTES = [bytes([number]) for number in range(256)]


def is_split(batch: Any) -> bool:
    """Whether the batch is from a distributed data set, and so has a part for each replica."""
    return any(isinstance(x, tf.distribute.DistributedValues) for x in tf.nest.flatten(batch))


def run_on_shares(
    world: World,
    function: Callable[[Any], Any],
    batch: Any,
    use_filler: bool = True,
    whole: bool = False,
) -> tuple[Any, ...]:
    """Calls `function` on each of this worker's replicas, and returns their results.

    Args:
        world: The replicas.
        function: What each of them does with its share. `steps.current()` tells it that one's size.
        batch: The global batch, or a batch of a distributed data set.
        use_filler: If the batch has fewer examples than there are replicas, whether a replica with
            none borrows one from another. Many layers fail on an empty batch.
        whole: Whether rank 0's share is the whole batch, which is then the others' filler. Each is
            told that it is the only replica.
    """
    already_split, strategy = is_split(batch), world.strategy
    assert strategy is not None

    def share_of(data: Any) -> tuple[Any, tf.Tensor, tf.Tensor]:
        """The replica's examples, their number without any filler, and that of the global batch."""
        if whole:
            data = gathered(world, data) if already_split else data
            length = length_of(data)
            return data, length * int(world.rank == 0), length
        length, replica = length_of(data), tf.distribute.get_replica_context()
        if already_split:
            total = replica.all_reduce("sum", tf.cast(length, tf.float32))
            return data, length, tf.cast(total, length.dtype)
        start, end = (length * rank // world.size for rank in (world.rank, world.rank + 1))
        count = end - start
        end = tf.maximum(end, start + 1) if use_filler else end
        return slice_batch(data, start, end), count, length

    def on_replica(data: Any) -> Any:
        # On the host, so that a GPU is sent only its own share.
        with contextlib.nullcontext() if already_split else tf.device(world.host):
            share, count, total = share_of(as_tensors(data))
        fraction = tf.cast(count / tf.maximum(total, 1), tf.float32)
        with steps.running(steps.ReplicaStep(count, fraction)):
            return function(share)

    with steps.counting_replicas(strategy, lambda: 1) if whole else contextlib.nullcontext():
        results = strategy.run(tf.autograph.experimental.do_not_convert(on_replica), (batch,))
    return strategy.experimental_local_results(results)


def run_and_join(world: World, function: Callable[[Any], Any], batch: Any, **options: bool) -> Any:
    """What `function(batch)` gives on one device. The options are those of `run_on_shares`."""
    if options.get("whole"):
        return run_on_shares(world, function, batch, **options)[0]

    def own_rows(output: Any) -> Any:
        """Drops the filler's output. A scalar becomes one row, as in Keras's `predict`."""
        return slice_batch(output, 0, steps.current().count) if output.shape.rank else output[None]

    parts = run_on_shares(world, lambda share: _map(own_rows, function(share)), batch, **options)
    return joined(parts) if world.workers == 1 else gathered(world.of_workers, joined(parts))


def on_all_examples(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a step: calls `function` as one device would, with the arguments of all replicas joined.

    Each argument has a row for each example of the share, and keeps its mask.
    """
    world, count = current_world(), steps.current().count

    def with_mask(value: Any) -> Any:
        whole = gathered(world, slice_batch(value, 0, count))
        if (mask := keras_training.mask_of(value)) is not None:
            keras_training.set_mask(whole, gathered(world, mask[:count]))
        return whole

    arguments = _map(with_mask, arguments)
    with steps.counting_replicas(tf.distribute.get_strategy(), lambda: 1):
        return function(*arguments)


def as_python(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Replicas cannot communicate from inside a tf.function of their own.

    So such a step runs as Python, converted by AutoGraph as its tf.function would have done.
    """
    if isinstance(step, tf.types.experimental.PolymorphicFunction):
        return functools.partial(tf.autograph.to_graph(_call), step.python_function)
    return step


def _call(function: Callable[[Any], Any], data: Any) -> Any:
    return function(data)


def _map(function: Callable[..., Any], *structures: Any) -> Any:
    """`keras.tree.map_structure` that leaves None alone."""
    return keras.tree.map_structure(
        lambda *xs: None if xs[0] is None else function(*xs), *structures
    )


def as_tensors(batch: Any) -> Any:
    def convert(x: Any) -> Any:
        if isinstance(x, tf.experimental.Optional):  # That is how None comes out of a data set.
            return None
        return x if tf.is_tensor(x) or is_split(x) else keras.ops.convert_to_tensor(x)

    return _map(convert, batch)


def length_of(batch: Any) -> tf.Tensor:
    first = next(x for x in keras.tree.flatten(batch) if x is not None and x.shape.rank != 0)
    return first.nrows(tf.int32) if isinstance(first, tf.RaggedTensor) else tf.shape(first)[0]


def joined(batches: Sequence[Any]) -> Any:
    def concat(*parts: Any) -> Any:
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(parts))
        return parts[0] if parts[0].shape.rank == 0 else tf.concat(list(parts), 0)

    return _map(concat, *batches)


def gathered(world: World, batch: Any) -> Any:
    """`allgather` of a structure, also with ragged and sparse tensors and strings."""

    def gather(x: Any) -> Any:
        if x.shape.rank == 0:
            return x
        if isinstance(x, tf.RaggedTensor):
            values, lengths = gather(x.values), gather(x.row_lengths())
            return tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
        if isinstance(x, tf.SparseTensor):
            return tf.sparse.from_dense(gather(tf.sparse.to_dense(x)))
        if x.dtype == tf.string:  # No collective takes text, so each byte travels as a number.
            characters = tf.strings.bytes_split(tf.reshape(x, [-1]))
            numbers = tf.reshape(tf.io.decode_raw(characters.values, tf.uint8), [-1])
            numbers = gather(characters.with_values(tf.cast(numbers, tf.int32)))
            texts = tf.strings.reduce_join(tf.gather(_BYTES, numbers), 1)
            return tf.reshape(texts, tf.concat([[-1], tf.shape(x)[1:]], 0))
        return allgather_in(world, as_tensor(x, "Joining the replicas' batches"))

    return _map(gather, batch)
