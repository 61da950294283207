"""`weightbook.distribute`'s collectives, with Horovod's arguments and between processes.

A `name` only names the ops: calls are matched by their order. So `ignore_name_scope` has no effect.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from weightbook import distribute
from weightbook.distribute import Average, Compression
from weightbook.distribute._cluster.world import entered
from weightbook.distribute._collectives import transfer
from weightbook.distribute._collectives.reduction import ReduceOp
from weightbook.horovod import _ranks
from weightbook.horovod._ranks import global_process_set

__all__ = [
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_variables",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "reducescatter",
]

_as_python = tf.autograph.experimental.do_not_convert


def among_ranks(process_set: Any = global_process_set) -> contextlib.AbstractContextManager[None]:
    """In this block, the collectives of `weightbook.distribute` count each process once."""
    _ranks.check_process_set(process_set)
    return entered(_ranks.world())


@_as_python
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: Any = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Combines the ranks' tensors, with the options of `weightbook.distribute.allreduce`.

    >>> float(hvd.allreduce(1.5, op=hvd.Sum))  # 3.0 on two ranks.
    1.5

    `compression` may also be an object of your own, with `compress` and `decompress`.
    """
    options = compression, op, prescale_factor, postscale_factor, process_set
    return grouped_allreduce([tensor], average, device_dense, device_sparse, *options, name=name)[0]


@_as_python
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """`allreduce` of each tensor, in one message for each type. None stays in its place.

    >>> first, unused = hvd.grouped_allreduce([tf.ones(2), None])
    >>> first.numpy().tolist(), unused
    ([1.0, 1.0], None)
    """
    sent, contexts, compressor = list(tensors), {}, None
    if not isinstance(compression, Compression) and hasattr(compression, "compress"):
        compressor, compression = compression, Compression.none
    for i, tensor in enumerate(sent):
        if isinstance(tensor, tf.IndexedSlices):
            if op in (None, Average) and average is not False and tensor.dtype.is_integer:
                # Horovod's average of such slices is a float.
                sent[i] = tf.IndexedSlices(tensor.values / 1, tensor.indices, tensor.dense_shape)
        elif compressor and tensor is not None:
            sent[i], contexts[i] = compressor.compress(tensor)
    options = device_dense, device_sparse, compression, op, prescale_factor, postscale_factor, name
    with among_ranks(process_set):
        results = distribute.grouped_allreduce(sent, average, *options)
    return [
        compressor.decompress(x, contexts[i]) if compressor and i in contexts else x
        for i, x in enumerate(results)
    ]


@_as_python
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> tf.Tensor:
    """Joins the ranks' tensors along the first axis, whose length may differ among them.

    >>> hvd.allgather([hvd.rank()]).numpy().tolist()  # [0, 1] on two ranks.
    [0]
    """
    with among_ranks(process_set):
        return distribute.allgather(tensor, name)


@_as_python
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> list[tf.Tensor]:
    """`allgather` of each tensor, in one message for each type.

    >>> [len(rows) for rows in hvd.grouped_allgather([x, y])]
    [64, 64]
    """
    with among_ranks(process_set), tf.name_scope(name or "grouped_allgather"):
        return transfer.grouped_allgather(tensors)


@_as_python
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> tf.Tensor:
    """The tensor of `root_rank`. Every rank passes one of that shape and type.

    >>> int(hvd.broadcast(7 + hvd.rank(), root_rank=0))
    7
    """
    with among_ranks(process_set):
        return distribute.broadcast(tensor, root_rank, name)


@_as_python
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: Any = global_process_set,
    inplace: bool = False,
) -> None:
    """Gives each variable, and each dynamic table, the value that it has on `root_rank`.

    >>> hvd.broadcast_variables(model.variables, root_rank=0)

    `inplace` has no effect.
    """
    with among_ranks(process_set):
        distribute.broadcast_variables(variables, root_rank)


@_as_python
def broadcast_(
    variables: Sequence[Any],
    root_rank: int,
    name: str | None = None,
    process_set: Any = global_process_set,
) -> list[tf.Tensor]:
    """`broadcast_variables` that returns the new values.

    >>> float(hvd.broadcast_([tf.Variable(2.0)], root_rank=0)[0])
    2.0
    """
    broadcast_variables(variables, root_rank, process_set)
    return [tf.convert_to_tensor(variable) for variable in variables]


@_as_python
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> Any:
    """Sends each rank its part of the rows, as `weightbook.distribute.alltoall` does.

    >>> hvd.alltoall([10, 20]).numpy().tolist()  # On two ranks, rank 1 would get [20, 20].
    [10, 20]
    """
    with among_ranks(process_set):
        return distribute.alltoall(tensor, splits, name)


@_as_python
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Compression = Compression.none,
    op: ReduceOp = Average,
    name: str | None = None,
    process_set: Any = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """This rank's share of the rows of `allreduce`, with the op Sum or Average.

    >>> hvd.reducescatter([1.0, 2.0]).numpy().tolist()  # Two ranks get one row each.
    [1.0, 2.0]
    """
    factors = {"prescale_factor": prescale_factor, "postscale_factor": postscale_factor}
    with among_ranks(process_set):
        return distribute.reducescatter(tensor, device_dense, compression, op, name, **factors)


@_as_python
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Compression = Compression.none,
    op: ReduceOp = Average,
    process_set: Any = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[tf.Tensor]:
    """`reducescatter` of each tensor, one after the other.

    >>> [len(rows) for rows in hvd.grouped_reducescatter([x, x[:8]])]
    [64, 8]
    """
    options = device_dense, compression, op, None, process_set, False
    return [reducescatter(x, *options, prescale_factor, postscale_factor) for x in tensors]


@_as_python
def barrier(process_set: Any = global_process_set) -> None:
    """Waits until every rank has called it.

    >>> hvd.barrier()
    """
    with among_ranks(process_set):
        distribute.barrier()


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: Any = global_process_set,
) -> Any:
    """The value of `root_rank`, on every rank. Those of the others are ignored.

    >>> hvd.broadcast_object({"epoch": 3, "classes": ("shirt", "bag")}, root_rank=0)
    {'epoch': 3, 'classes': ('shirt', 'bag')}

    It may be None, a bool, a number, a string, bytes, a `pathlib.Path`, a NumPy array or a tensor,
    and lists, tuples, sets, dicts and `argparse.Namespace`s of these. A variable arrives as a
    tensor. Nothing is pickled, so anything else raises ValueError on every rank.
    """
    _check_eager("broadcast_object")
    with among_ranks(process_set):
        return transfer.broadcast_object(obj, root_rank)


def allgather_object(
    obj: Any, session: None = None, name: str | None = None, process_set: Any = global_process_set
) -> list[Any]:
    """The value of each rank, in the order of the ranks. It takes what `broadcast_object` takes.

    >>> hvd.allgather_object({"examples": len(x)})
    [{'examples': 64}]
    """
    _check_eager("allgather_object")
    with among_ranks(process_set):
        return transfer.allgather_object(obj)


def _check_eager(function: str) -> None:
    if not tf.executing_eagerly():
        raise ValueError(f"{function} gives Python values. Call it outside any tf.function.")
