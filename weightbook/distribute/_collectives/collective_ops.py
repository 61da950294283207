"""Runs TensorFlow's collective ops between the workers' CPUs, or by NCCL between their GPUs.

Each worker takes part once, however many replicas it has. Nothing here checks that the workers
agree on shapes and types: `rendezvous` does that.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from weightbook._compat import tf_functions
from weightbook.distribute._cluster import watchdog
from weightbook.distribute._cluster.world import World, process

# "wb" in ASCII. It is far from the group keys that a strategy counts up from 1.
_GROUP_KEY = 0x77620000
# A group has devices of one type, so the GPUs need their own.
_NCCL_GROUP_KEY = _GROUP_KEY + 1
_NCCL_DTYPES = tf.float16, tf.float32, tf.float64

# The ops lack these types, which travel as another type of the same size or as int32.
_BITCAST_TO = {tf.bfloat16: tf.float16, tf.uint32: tf.int32, tf.uint64: tf.int64}
_CAST_TO_INT32 = {tf.bool, tf.int8, tf.uint8, tf.int16, tf.uint16}
_DTYPES = {tf.float16, tf.float32, tf.float64, tf.int32, tf.int64, *_BITCAST_TO, *_CAST_TO_INT32}


def as_tensor(value: Any, collective: str, needs_rows: bool = False) -> tf.Tensor:
    """A user's value as a tensor that the ops can send. `collective` names the call in errors."""
    tensor = tf.convert_to_tensor(value)
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"{collective} takes real numbers; got {tensor.dtype.name}. Cast them.")
    if needs_rows and tensor.shape.rank == 0:
        raise ValueError(f"{collective} works along a first axis, and got a scalar. Reshape it.")
    return tensor


def reduce_across_workers(
    world: World, tensor: tf.Tensor, merge_op: str, final_op: str = "Id"
) -> tf.Tensor:
    """Combines the workers' tensors by "Add", "Min", "Max" or "Mul". "Div" makes a sum a mean."""
    if world.workers == 1:
        return tensor
    sent = tf.cast(tensor, tf.int32) if tensor.dtype in _CAST_TO_INT32 else tensor
    op = functools.partial(tf.raw_ops.CollectiveReduceV2, merge_op=merge_op, final_op=final_op)
    # A strategy runs NCCL in an order of its own, and two at once could wait for each other.
    by_nccl = process.uses_nccl and process.world.strategy is None and sent.dtype in _NCCL_DTYPES
    return tf.cast(_run(world, op, by_nccl, input=sent, ordering_token=[]), tensor.dtype)


def gather(world: World, tensor: tf.Tensor) -> tf.Tensor:
    """Stacks the workers' tensors, in a fixed order that TensorFlow chooses.

    That need not be the order of the workers' numbers. `Rendezvous.slots` tells it.
    """

    def send(x: tf.Tensor) -> tf.Tensor:
        block = tf.expand_dims(x, 0)
        return _run(world, tf.raw_ops.CollectiveGatherV2, input=block, ordering_token=[])

    return _transfer(tensor, send, if_empty=lambda x: tf.stack([x] * world.workers))


def all_to_all(world: World, tensor: tf.Tensor) -> tf.Tensor:
    """Sends `tensor[i]` to the i-th worker in the order of `gather`, and stacks what arrives."""

    def send(x: tf.Tensor) -> tf.Tensor:
        return _run(world, tf.raw_ops.CollectiveAllToAllV2, input=x, ordering_token=[])

    return _transfer(tensor, send, if_empty=tf.identity)


def broadcast(world: World, tensor: tf.Tensor, sender: int) -> tf.Tensor:
    """The tensor of the worker `sender`. The others' tensors give only its shape and type."""

    def send(x: tf.Tensor) -> tf.Tensor:
        if world.worker == sender:
            return _run(world, tf.raw_ops.CollectiveBcastSendV2, input=x)
        return _run(world, tf.raw_ops.CollectiveBcastRecvV2, shape=tf.shape(x), T=x.dtype)

    return tensor if world.workers == 1 else _transfer(tensor, send, if_empty=tf.identity)


def position(world: World) -> int:
    """A number that grows with each collective. Workers that made the same calls agree on it."""
    return _read(_key_counter(world.host))


@contextlib.contextmanager
def turn(world: World) -> Iterator[list[Any]]:
    """In a graph, makes room among the collectives for a call into Python that makes its own.

    The block's ops follow the earlier collectives. Later ones wait for those that it lists.
    """
    last_ops: list[Any] = []
    if world.workers == 1:
        yield last_ops
        return
    mark = functools.partial(
        tf.raw_ops.AssignAddVariableOp, resource=_key_counter(world.host), value=0
    )
    with tf.control_dependencies([mark()]):
        yield last_ops
    with tf.control_dependencies(last_ops):
        mark()


def _transfer(
    tensor: tf.Tensor, send: Callable[..., Any], if_empty: Callable[..., Any]
) -> tf.Tensor:
    """`send(tensor)`, in a type that the ops have. They may crash on an empty tensor."""
    if tensor.dtype in _BITCAST_TO:
        convert, sent = tf.bitcast, tf.bitcast(tensor, _BITCAST_TO[tensor.dtype])
    else:
        convert = tf.cast
        sent = tf.cast(tensor, tf.int32) if tensor.dtype in _CAST_TO_INT32 else tensor
    if (size := tensor.shape.num_elements()) is None:
        received = tf.cond(tf.size(sent) > 0, lambda: send(sent), lambda: if_empty(sent))
    else:
        received = send(sent) if size else if_empty(sent)
    return convert(received, tensor.dtype)


def _run(
    world: World, op: Callable[..., tf.Tensor], by_nccl: bool = False, **arguments: Any
) -> tf.Tensor:
    """Runs one collective op. TensorFlow matches it across the workers by its instance key.

    The key comes from a variable that is incremented before and after the op. So a graph runs its
    collectives in the order of the program, also in a loop, and never prunes one whose result this
    worker does not use. The variable is odd while an op is running, which the watchdog looks for.
    """
    if not tf.executing_eagerly():
        _check_graph()
    device, group_key, hint = world.host, _GROUP_KEY, "ring"
    if by_nccl:
        device, group_key, hint = device.replace("CPU", "GPU"), _NCCL_GROUP_KEY, "nccl"
    with tf.device(world.host), watchdog.reporting_lost_workers(world):
        counter = _key_counter(world.host)
        with tf.control_dependencies([x for x in arguments.values() if tf.is_tensor(x)]):
            tf.raw_ops.AssignAddVariableOp(resource=counter, value=1)
        key = tf.raw_ops.ReadVariableOp(resource=counter, dtype=tf.int32)
        group = {"group_size": world.workers, "group_key": group_key}
        with tf.device(device):
            result = op(instance_key=key, communication_hint=hint, **group, **arguments)
        with tf.control_dependencies([result]):
            tf.raw_ops.AssignAddVariableOp(resource=counter, value=1)
        return result


def _check_graph() -> None:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise NotImplementedError(
            "A collective between workers cannot run in a session of TensorFlow 1. Call it "
            "eagerly, or in a tf.function."
        )
    if tf_functions.is_compiled():
        raise ValueError(
            "XLA cannot compile a collective between workers. Pass jit_compile=False to `compile` "
            "or `tf.function`, or compile only the part that computes the gradients."
        )


@functools.cache
def _key_counter(device: str) -> tf.Tensor:
    # A bare handle, because a tf.Variable made in a scope would be distributed.
    with tf.init_scope(), tf.device(device):
        handle = tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name="weightbook_instance")
        tf.raw_ops.AssignVariableOp(resource=handle, value=0)

    def running_key() -> int | None:
        key = _read(handle)
        return key if key % 2 else None

    watchdog.add_probe(running_key)
    return handle


def _read(counter: tf.Tensor) -> int:
    return int(tf.raw_ops.ReadVariableOp(resource=counter, dtype=tf.int32))
