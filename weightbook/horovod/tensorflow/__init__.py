"""`horovod.tensorflow`: a rank is a process, with its own batch and its own variables."""

from typing import Any

from weightbook.distribute._cluster import ranks as _joining
from weightbook.distribute._collectives import reduction as _reduction
from weightbook.distribute._collectives.reduction import *  # noqa: F403
from weightbook.horovod import _built, _collectives, _ranks, _unsupported
from weightbook.horovod._batch_norm import SyncBatchNormalization
from weightbook.horovod._built import *  # noqa: F403
from weightbook.horovod._collectives import *  # noqa: F403
from weightbook.horovod._optimizer import DistributedOptimizer
from weightbook.horovod._ranks import *  # noqa: F403
from weightbook.horovod._ranks import local_rank_op, local_size_op, rank_op, size_op
from weightbook.horovod._tape import DistributedGradientTape, PartialDistributedGradientTape
from weightbook.horovod.tensorflow import keras

__all__ = [
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "SyncBatchNormalization",
    "keras",
    "local_rank_op",
    "local_size_op",
    "rank_op",
    "size_op",
]
__all__ += _built.__all__
__all__ += _collectives.__all__
__all__ += _ranks.__all__
__all__ += _reduction.__all__

# Already now, because a script may run TensorFlow before it calls `init`.
_joining.join_when_tensorflow_starts()


def __getattr__(name: str) -> Any:
    raise _unsupported.error_for(__name__, name)
