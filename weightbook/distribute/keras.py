"""The collectives for Python and NumPy values, with the signatures of `horovod.tensorflow.keras`.

The four functions defined here return NumPy values, and so cannot run in a `tf.function`. The
other names are those of `weightbook.distribute`.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.distribute._cluster.join import init
from weightbook.distribute._cluster.world import local_rank, rank, size
from weightbook.distribute._collectives import allreduce as _allreduce
from weightbook.distribute._collectives import reduction as _reduction
from weightbook.distribute._collectives import transfer as _transfer
from weightbook.distribute._collectives.reduction import *  # noqa: F403
from weightbook.distribute._collectives.reduction import Average, Compression, ReduceOp
from weightbook.distribute._collectives.transfer import barrier, broadcast_variables

__all__ = [
    "allgather",
    "allreduce",
    "barrier",
    "broadcast",
    "broadcast_variables",
    "init",
    "local_rank",
    "rank",
    "reducescatter",
    "size",
]
__all__ += _reduction.__all__


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: ReduceOp | None = None,
    compression: Compression = Compression.none,
) -> Any:
    """Combines the replicas' values, with the options of `weightbook.distribute.allreduce`.

    >>> wb.distribute.keras.allreduce([0.25, 0.5], prescale_factor=100).tolist()
    [25.0, 50.0]
    """
    options = compression, _allreduce.chosen_op(op, average), prescale_factor, postscale_factor
    return _as_value(_allreduce.allreduce(_as_array(value), None, "", "", *options, name))


def allgather(value: Any, name: str | None = None) -> Any:
    """Joins the replicas' arrays along the first axis.

    >>> wb.distribute.keras.allgather([wb.distribute.rank()]).tolist()  # [0, 1] on two replicas.
    [0]
    """
    return _as_value(_transfer.allgather(_as_array(value), name))


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """The value of the replica `root_rank`. Every replica passes one of that shape and type.

    >>> last_epoch = 12 if wb.distribute.rank() == 0 else 0
    >>> print(wb.distribute.keras.broadcast(last_epoch, root_rank=0))
    12
    """
    return _as_value(_transfer.broadcast(_as_array(value), root_rank, name))


def reducescatter(value: Any, name: str | None = None, op: ReduceOp = Average) -> Any:
    """This replica's share of the rows of `allreduce`.

    >>> wb.distribute.keras.reducescatter([1.0, 2.0]).tolist()  # Two replicas get one row each.
    [1.0, 2.0]
    """
    return _as_value(_allreduce.reducescatter(_as_array(value), op=op, name=name))


def _as_array(value: Any) -> Any:
    if not tf.executing_eagerly():
        raise ValueError(
            "distribute.keras gives NumPy values, which a tf.function does not have. There, call "
            "the function of that name in weightbook.distribute."
        )
    if isinstance(value, tf.IndexedSlices):
        return value
    # TensorFlow would choose an integer's type by its value, which may differ between replicas.
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        raise ValueError(f"A collective takes numbers or an array of them; got {value!r}.")
    return array


def _as_value(tensor: Any) -> Any:
    return tensor if isinstance(tensor, tf.IndexedSlices) else tensor.numpy()
