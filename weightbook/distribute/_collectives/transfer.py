"""The public collectives that move values without combining them.

Their gradients are Horovod's, which expect the replicas' gradients to be averaged afterwards. A
prepared model sums them, and so gets the true gradients.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook.distribute._cluster import steps
from weightbook.distribute._cluster.external_state import external_states
from weightbook.distribute._cluster.world import World, current_world
from weightbook.distribute._collectives import collective_ops, plain_data, reduction, rendezvous
from weightbook.distribute._collectives.collective_ops import as_tensor
from weightbook.distribute._collectives.rendezvous import Rendezvous, Request, shape_of
from weightbook.distribute._collectives.rows import exchange_rows, gather_counts, gather_rows

# The most that `broadcast_bytes` sends at once. A message of gRPC holds less than 2 GB.
_PIECE_BYTES = 2**27
# A rank that cannot encode its value sends this and the reason, so that the others do not wait.
_FAILED = b"!"


class _SplitsError(tf.errors.InvalidArgumentError, ValueError):
    """The splits of `alltoall` do not fit its rows. Horovod raises the first type."""


@tf.autograph.experimental.do_not_convert
def allgather(tensor: Any, name: str | None = None) -> tf.Tensor:
    """Joins the replicas' tensors along the first axis, whose length may differ among them.

    >>> wb.distribute.allgather([wb.distribute.rank()]).numpy().tolist()  # [0, 1] on two replicas.
    [0]
    """
    with tf.name_scope(name or "allgather"):
        return allgather_in(current_world(), as_tensor(tensor, "allgather", needs_rows=True))


def allgather_in(world: World, tensor: tf.Tensor) -> tf.Tensor:
    rank = world.rank

    @tf.custom_gradient
    def gather(x: tf.Tensor) -> Any:
        joined, lengths = gather_rows(world, x)

        def backward(gradient: Any) -> tf.Tensor:
            start = tf.reduce_sum(lengths[:rank])
            return reduction.mean(world, gradient)[start : start + lengths[rank]]

        return joined, steps.exact_in_a_step(backward, world.size)

    return gather(tensor)


@tf.autograph.experimental.do_not_convert
def grouped_allgather(tensors: Sequence[Any]) -> list[tf.Tensor]:
    """`allgather` of each tensor, in one message for each type and one for their lengths."""
    if len(tensors) <= 2:  # That would save nothing.
        return list(map(allgather, tensors))
    world = current_world()
    tensors = [as_tensor(x, "allgather", needs_rows=True) for x in tensors]
    row_shapes = [tf.shape(x, tf.int64)[1:] for x in tensors]
    own_rows = tf.stack([tf.shape(x, tf.int64)[0] for x in tensors])
    label = f"allgather of {', '.join(x.dtype.name for x in tensors)} rows"
    rows = gather_counts(world, Request(label, [shape_of(x)[1:] for x in tensors], own_rows))
    sizes = rows * tf.stack(list(map(tf.reduce_prod, row_shapes)))

    results = list(tensors)
    for dtype in dict.fromkeys(x.dtype for x in tensors):
        group = [i for i, x in enumerate(tensors) if x.dtype == dtype]
        joined = allgather(tf.concat([tf.reshape(tensors[i], [-1]) for i in group], 0))
        piece_sizes = tf.reshape(tf.gather(sizes, group, axis=1), [-1])
        pieces = tf.split(joined, piece_sizes, num=world.size * len(group))
        for place, i in enumerate(group):
            shape = tf.concat([[tf.reduce_sum(rows[:, i])], row_shapes[i]], 0)
            results[i] = tf.reshape(tf.concat(pieces[place :: len(group)], 0), shape)
            results[i].set_shape(tf.TensorShape([None]).concatenate(tensors[i].shape[1:]))
    return results


@tf.autograph.experimental.do_not_convert
def broadcast(tensor: Any, root_rank: int, name: str | None = None) -> tf.Tensor:
    """The tensor of the replica `root_rank`. Every replica passes one of that shape and type.

    >>> int(wb.distribute.broadcast(7 + wb.distribute.rank(), root_rank=0))  # On every replica.
    7
    """
    world, tensor = current_world(), as_tensor(tensor, "broadcast")
    root_rank, rank = _checked_rank(world, root_rank), world.rank

    def carry_out(agreed: Rendezvous) -> list[tf.Tensor]:
        return [_from_root(world, agreed.payloads, root_rank)] * len(world.devices)

    @tf.custom_gradient
    def send(x: tf.Tensor) -> Any:
        def backward(gradient: Any) -> tf.Tensor:
            mean = reduction.mean(world, gradient)
            return mean if rank == root_rank else tf.zeros_like(mean)

        label = f"broadcast(root_rank={root_rank}) of {x.dtype.name}"
        received = rendezvous.run(world, Request(label, [shape_of(x)], x), carry_out)
        return received, steps.exact_in_a_step(backward, world.size)

    with tf.name_scope(name or "broadcast"):
        return send(tensor)


@tf.autograph.experimental.do_not_convert
def broadcast_variables(variables: Iterable[Any], root_rank: int) -> None:
    """Gives every replica's copy of each variable the value that it has on `root_rank`.

    >>> epoch = tf.Variable(3 if wb.distribute.rank() == 0 else 0)
    >>> wb.distribute.broadcast_variables([epoch, *model.weights], root_rank=0)
    >>> int(epoch)  # On every replica.
    3

    A dynamic table of which each worker has its own copy is sent whole.
    """
    world, given = current_world(), list(variables)
    root_rank = _checked_rank(world, root_rank)
    variables = [v.value if isinstance(v, keras.Variable) else v for v in given]
    if others := [v for v in variables if not isinstance(v, tf.Variable)]:
        raise ValueError(f"broadcast_variables takes variables; got {others[0]!r}. Use broadcast.")

    def copy_on(replica: int, variable: tf.Variable) -> tf.Variable:
        if not isinstance(variable, tf.distribute.DistributedValues):
            return variable
        return variable.values[replica % len(variable.values)]

    def carry_out(agreed: Rendezvous) -> list[None]:
        for per_replica in zip(*agreed.payloads, strict=True):
            copies = [copy_on(replica, variable) for replica, variable in enumerate(per_replica)]
            tensors = [as_tensor(copy, "broadcast_variables") for copy in copies]
            value = _from_root(world, tensors, root_rank)
            # The replicas share one copy of a variable that is not distributed.
            for copy in {id(copy): copy for copy in copies}.values():
                copy.assign(value)
        return [None] * len(world.devices)

    dtypes = ", ".join(v.dtype.name for v in variables)
    label = f"broadcast_variables(root_rank={root_rank}) of {len(variables)}: {dtypes}"
    shapes = [shape_of(copy_on(0, variable)) for variable in variables]
    rendezvous.run(world, Request(label, shapes, variables), carry_out)
    if world.workers > 1 and not world.in_replica:
        for state in external_states(given):
            state.broadcast(world.of_workers, root_rank // len(world.devices))


@tf.autograph.experimental.do_not_convert
def alltoall(tensor: Any, splits: Any = None, name: str | None = None) -> Any:
    """Sends the first `splits[0]` rows to rank 0, the next `splits[1]` to rank 1, and so on.

    >>> rows, counts = wb.distribute.alltoall([10, 20, 30], splits=[3])  # A split for each rank.
    >>> rows.numpy().tolist(), counts.numpy().tolist()
    ([10, 20, 30], [3])

    Without `splits`, every rank is sent equally many rows.

    Returns:
        The rows that arrive, in the order of their senders' ranks. With `splits`, also how
        many came from each rank.
    """
    world, tensor = current_world(), as_tensor(tensor, "alltoall", needs_rows=True)

    @tf.custom_gradient
    def exchange(x: tf.Tensor) -> Any:
        rows, received = exchange_rows(world, x, _checked_splits(world, x, splits))

        def backward(gradient: Any, _: Any) -> tf.Tensor:
            return exchange_rows(world, tf.convert_to_tensor(gradient), received)[0]

        return (rows, tf.cast(received, tf.int32)), steps.exact_in_a_step(backward)

    with tf.name_scope(name or "alltoall"):
        rows, received = exchange(tensor)
    return rows if splits is None else (rows, received)


@tf.autograph.experimental.do_not_convert
def barrier() -> None:
    """Waits until every replica has called it.

    >>> if wb.distribute.rank() == 0:
    ...     np.save("labels.npy", y)
    >>> wb.distribute.barrier()
    >>> np.load("labels.npy").shape  # Now every worker can read the file.
    (64,)
    """
    rendezvous.run(current_world(), Request("barrier()", [], None), lambda agreed: agreed.payloads)


def from_chief(value: Any) -> Any:
    """The chief's plain data, on every worker."""
    return value if current_world().workers == 1 else broadcast_object(value, 0)


def broadcast_object(value: Any, root_rank: int) -> Any:
    """The value of `root_rank`, which may be whatever `plain_data` takes."""
    is_root = current_world().rank == root_rank
    data = broadcast_bytes(_encoded(value) if is_root else b"", root_rank)
    return value if is_root and not data.startswith(_FAILED) else _decoded(data, root_rank)


def allgather_object(value: Any) -> list[Any]:
    """The value of each rank, which may be whatever `plain_data` takes."""
    data = _encoded(value)
    words = np.concatenate([[len(data)], _as_words(data)])
    joined, lengths = gather_rows(current_world(), tf.constant(words))
    parts = np.split(joined.numpy(), np.cumsum(lengths)[:-1])
    return [_decoded(part[1:].tobytes()[: part[0]], rank) for rank, part in enumerate(parts)]


def broadcast_bytes(data: bytes, root_rank: int) -> bytes:
    """The bytes of `root_rank`, of any length. Those of the other ranks are ignored."""
    size = int(broadcast(np.int64(len(data)), root_rank))
    is_root, pieces = current_world().rank == root_rank, []
    for start in range(0, size, _PIECE_BYTES):
        length = min(_PIECE_BYTES, size - start)
        own = data[start : start + length] if is_root else bytes(length)
        pieces.append(broadcast(_as_words(own), root_rank).numpy().tobytes()[:length])
    return b"".join(pieces)


def _encoded(value: Any) -> bytes:
    try:
        return plain_data.encode(value)
    except ValueError as error:
        return _FAILED + str(error).encode()


def _decoded(data: bytes, sender: int) -> Any:
    if data.startswith(_FAILED):
        raise ValueError(f"On rank {sender}: {data[1:].decode()}")
    return plain_data.decode(data)


def _as_words(data: bytes) -> np.ndarray:
    """The collective ops have no type of one byte."""
    return np.frombuffer(data + bytes(-len(data) % 8), np.int64)


def _checked_splits(world: World, tensor: tf.Tensor, splits: Any) -> tf.Tensor:
    length = tf.cast(shape_of(tensor)[0], tf.int64)
    if splits is None:
        problem = f"alltoall needs a multiple of {world.size} rows. Pass splits."
        splits = tf.fill([world.size], length // world.size)
    else:
        problem = f"splits must be {world.size} integers from 0 up, which add up to the rows."
        splits = tf.convert_to_tensor(splits)
        if not splits.dtype.is_integer or not splits.shape.is_compatible_with([world.size]):
            raise _SplitsError(None, None, problem)
        splits = tf.cast(tf.ensure_shape(splits, [world.size]), tf.int64)
    valid = tf.reduce_all(splits >= 0) & (tf.reduce_sum(splits) == length)
    if tf.executing_eagerly() and not valid:
        raise _SplitsError(None, None, problem)
    with tf.control_dependencies([tf.debugging.Assert(valid, [problem])]):
        return tf.identity(splits)


def _from_root(world: World, tensors: list[tf.Tensor], root_rank: int) -> tf.Tensor:
    """The root's tensor, given the tensor of each of this worker's replicas."""
    sender, replica = divmod(root_rank, len(world.devices))
    received = collective_ops.broadcast(world, tensors[replica], sender)
    return tf.ensure_shape(received, tensors[replica].shape)


def _checked_rank(world: World, rank: Any) -> int:
    if not isinstance(rank, int | np.integer) or not 0 <= rank < world.size:
        raise ValueError(f"root_rank must be an integer from 0 to {world.size - 1}; got {rank!r}.")
    return int(rank)
