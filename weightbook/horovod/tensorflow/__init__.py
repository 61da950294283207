"""`horovod.tensorflow`: a rank is a process, with its own batch and its own variables."""

from typing import Any

from weightbook.distribute import Adasum, Average, Compression, Max, Min, Product, Sum
from weightbook.distribute._cluster import ranks as _joining
from weightbook.horovod import _unsupported
from weightbook.horovod._batch_norm import SyncBatchNormalization
from weightbook.horovod._built import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from weightbook.horovod._collectives import (
    allgather,
    allgather_object,
    allreduce,
    alltoall,
    barrier,
    broadcast,
    broadcast_,
    broadcast_object,
    broadcast_variables,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    reducescatter,
)
from weightbook.horovod._optimizer import DistributedOptimizer
from weightbook.horovod._ranks import (
    cross_rank,
    cross_size,
    global_process_set,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_rank_op,
    local_size,
    local_size_op,
    rank,
    rank_op,
    shutdown,
    size,
    size_op,
)
from weightbook.horovod._tape import DistributedGradientTape, PartialDistributedGradientTape
from weightbook.horovod.tensorflow import keras

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Max",
    "Min",
    "PartialDistributedGradientTape",
    "Product",
    "Sum",
    "SyncBatchNormalization",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_variables",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "init",
    "is_homogeneous",
    "is_initialized",
    "keras",
    "local_rank",
    "local_rank_op",
    "local_size",
    "local_size_op",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "rank_op",
    "reducescatter",
    "rocm_built",
    "shutdown",
    "size",
    "size_op",
]

# Already now, because a script may run TensorFlow before it calls `init`.
_joining.join_when_tensorflow_starts()


def __getattr__(name: str) -> Any:
    raise _unsupported.error_for(__name__, name)
