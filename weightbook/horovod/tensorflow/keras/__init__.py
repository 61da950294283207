"""`horovod.tensorflow.keras`, for scripts that train with `fit`."""

from typing import Any

from weightbook.distribute import Adasum, Average, Compression, Max, Min, Product, Sum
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
    allgather_object,
    barrier,
    broadcast_object,
    broadcast_variables,
)
from weightbook.horovod._optimizer import DistributedOptimizer, PartialDistributedOptimizer
from weightbook.horovod._ranks import (
    cross_rank,
    cross_size,
    global_process_set,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)
from weightbook.horovod.tensorflow.keras import callbacks
from weightbook.horovod.tensorflow.keras._functions import (
    allgather,
    allreduce,
    broadcast,
    load_model,
    reducescatter,
)

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedOptimizer",
    "Max",
    "Min",
    "PartialDistributedOptimizer",
    "Product",
    "Sum",
    "SyncBatchNormalization",
    "allgather",
    "allgather_object",
    "allreduce",
    "barrier",
    "broadcast",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "load_model",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "reducescatter",
    "rocm_built",
    "shutdown",
    "size",
]


def __getattr__(name: str) -> Any:
    raise _unsupported.error_for(__name__, name)
