"""`init`, and the questions that a script asks about its ranks."""

import collections
import functools
from typing import Any

import keras
import tensorflow as tf

from weightbook._compat import keras_training
from weightbook.distribute._cluster.ranks import init_ranks
from weightbook.distribute._cluster.world import World, process
from weightbook.horovod import _keras_2, _unsupported

# What both of Horovod's modules have. Only the one for TensorFlow also has `rank_op` and its like.
__all__ = [
    "cross_rank",
    "cross_size",
    "global_process_set",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "rank",
    "shutdown",
    "size",
]


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Finds the other ranks, from `TF_CONFIG`, `horovodrun`, `mpirun`, `srun` or `torchrun`.

    >>> hvd.init()
    >>> hvd.rank(), hvd.size()  # With no launcher, this process is alone.
    (0, 1)

    It does not start TensorFlow's devices, so `set_visible_devices` may follow. The ranks connect
    when TensorFlow first runs something. WEIGHTBOOK_TIMEOUT is how long they wait for each other.

    Args:
        comm: Must be None. A subset of the launcher's processes is not supported.
        process_sets: Must be None or empty.
    """
    for argument, value in ("comm", comm), ("process_sets", process_sets):
        if value is not None and value != []:
            _unsupported.refuse_process_sets(argument, value)
    process.ranks = init_ranks()
    _keras_2.accept_horovods_calls()
    if process.ranks.workers > 1:
        _keep_xla_off()


@functools.cache
def _keep_xla_off() -> None:
    """On a GPU, Keras would compile each training step with XLA, which has no collectives."""
    keras_training.never_jit_by_default(keras.Model)


def shutdown() -> None:
    """Undoes `init`. The connections stay open, so that `init` can be called again.

    >>> hvd.shutdown()
    >>> hvd.is_initialized()
    False
    """
    process.ranks = None


def is_initialized() -> bool:
    """Whether `init` has been called.

    >>> hvd.is_initialized()
    True
    """
    return process.ranks is not None


def check_process_set(process_set: Any) -> None:
    if process_set is not global_process_set:
        _unsupported.refuse_process_sets("process_set", process_set)


def world() -> World:
    if process.ranks is None:
        raise ValueError("Horovod has not been initialized. Call hvd.init() first.")
    return process.ranks


def rank() -> int:
    """This process's number, from 0 to `size() - 1`.

    >>> shard = x[hvd.rank() :: hvd.size()]
    >>> len(shard)  # 32 on two ranks.
    64
    """
    return world().worker


def size() -> int:
    """The number of processes.

    >>> 0.001 * hvd.size()  # A learning rate for the larger global batch.
    0.001
    """
    return world().workers


def local_rank() -> int:
    """This process's number among those on its host.

    >>> gpus = tf.config.list_physical_devices("GPU")
    >>> if gpus:
    ...     tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")
    """
    return world().local_worker


def local_size() -> int:
    """The number of processes on this host.

    >>> hvd.local_size()
    1
    """
    return _processes_by_host()[world().machines[rank()]]


def cross_rank() -> int:
    """This host's number among those that have a process with this `local_rank`.

    >>> hvd.cross_rank()
    0
    """
    return _hosts_with_this_local_rank().index(world().machines[rank()])


def cross_size() -> int:
    """The number of hosts that have a process with this `local_rank`.

    >>> hvd.cross_size()
    1
    """
    return len(_hosts_with_this_local_rank())


def is_homogeneous() -> bool:
    """Whether every host has the same number of processes.

    >>> hvd.is_homogeneous()
    True
    """
    return len(set(_processes_by_host().values())) == 1


def _processes_by_host() -> collections.Counter[str]:
    return collections.Counter(world().machines)


def _hosts_with_this_local_rank() -> list[str]:
    own = local_rank()
    return [host for host, count in _processes_by_host().items() if count > own]


def rank_op(name: str | None = None) -> tf.Tensor:
    """`rank()` as a tensor.

    >>> int(hvd.rank_op())
    0
    """
    return tf.constant(rank(), name=name or "rank")


def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """`size()` as a tensor.

    >>> int(hvd.size_op())
    1
    """
    if process_set_id != 0:
        _unsupported.refuse_process_sets("process_set_id", process_set_id)
    return tf.constant(size(), name=name or "size")


def local_rank_op(name: str | None = None) -> tf.Tensor:
    """`local_rank()` as a tensor.

    >>> int(hvd.local_rank_op())
    0
    """
    return tf.constant(local_rank(), name=name or "local_rank")


def local_size_op(name: str | None = None) -> tf.Tensor:
    """`local_size()` as a tensor.

    >>> int(hvd.local_size_op())
    1
    """
    return tf.constant(local_size(), name=name or "local_size")


class _GlobalProcessSet:
    """All ranks. Scripts may pass it as `process_set`."""

    process_set_id = 0
    rank, size = staticmethod(rank), staticmethod(size)

    @property
    def ranks(self) -> list[int]:
        return list(range(size()))

    def included(self) -> bool:
        return True

    def __repr__(self) -> str:
        return "global_process_set"


global_process_set = _GlobalProcessSet()
