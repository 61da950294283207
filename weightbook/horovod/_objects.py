"""Sends Python values between the ranks."""

from typing import Any

import tensorflow as tf

from weightbook.distribute._collectives.transfer import allgather_bytes, broadcast_bytes
from weightbook.horovod import _plain_data, _ranks
from weightbook.horovod._collectives import among_ranks
from weightbook.horovod._ranks import global_process_set

# A rank that cannot encode its value sends this and the reason, so that the others do not wait.
_FAILED = b"!"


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
    is_root = _ranks.rank() == root_rank
    with among_ranks(process_set):
        data = broadcast_bytes(_encoded(obj) if is_root else b"", root_rank)
    return obj if is_root and not data.startswith(_FAILED) else _decoded(data, root_rank)


def allgather_object(
    obj: Any, session: None = None, name: str | None = None, process_set: Any = global_process_set
) -> list[Any]:
    """The value of each rank, in the order of the ranks. It takes what `broadcast_object` takes.

    >>> hvd.allgather_object({"examples": len(x)})
    [{'examples': 64}]
    """
    _check_eager("allgather_object")
    with among_ranks(process_set):
        messages = allgather_bytes(_encoded(obj))
    return [_decoded(data, rank) for rank, data in enumerate(messages)]


def _check_eager(function: str) -> None:
    if not tf.executing_eagerly():
        raise ValueError(f"{function} gives Python values. Call it outside any tf.function.")


def _encoded(value: Any) -> bytes:
    try:
        return _plain_data.encode(value)
    except ValueError as error:
        return _FAILED + str(error).encode()


def _decoded(data: bytes, sender: int) -> Any:
    if data.startswith(_FAILED):
        raise ValueError(f"On rank {sender}: {data[1:].decode()}")
    return _plain_data.decode(data)
