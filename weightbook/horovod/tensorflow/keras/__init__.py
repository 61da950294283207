"""`horovod.tensorflow.keras`, for scripts that train with `fit`."""

from typing import Any

from weightbook.distribute._collectives import reduction as _reduction
from weightbook.distribute._collectives.reduction import *  # noqa: F403
from weightbook.horovod import _built, _ranks, _unsupported
from weightbook.horovod._batch_norm import SyncBatchNormalization
from weightbook.horovod._built import *  # noqa: F403
from weightbook.horovod._collectives import (
    allgather_object,
    barrier,
    broadcast_object,
    broadcast_variables,
)
from weightbook.horovod._optimizer import DistributedOptimizer, PartialDistributedOptimizer
from weightbook.horovod._ranks import *  # noqa: F403
from weightbook.horovod.tensorflow.keras import callbacks
from weightbook.horovod.tensorflow.keras._functions import (
    allgather,
    allreduce,
    broadcast,
    load_model,
    reducescatter,
)

__all__ = [
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "SyncBatchNormalization",
    "allgather",
    "allgather_object",
    "allreduce",
    "barrier",
    "broadcast",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "load_model",
    "reducescatter",
]
__all__ += _built.__all__
__all__ += _ranks.__all__
__all__ += _reduction.__all__


def __getattr__(name: str) -> Any:
    raise _unsupported.error_for(__name__, name)
