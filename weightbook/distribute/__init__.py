"""Replicas and workers: Horovod's collectives, `fit` across workers, and a resumable evaluator."""

from weightbook.distribute import keras
from weightbook.distribute._collectives import (
    allgather,
    alltoall,
    barrier,
    broadcast,
    broadcast_variables,
)
from weightbook.distribute._evaluator import CheckpointedEvaluator
from weightbook.distribute._fit import prepare
from weightbook.distribute._init import init
from weightbook.distribute._reduce import (
    Adasum,
    Average,
    Compression,
    Max,
    Min,
    Product,
    Sum,
    allreduce,
    grouped_allreduce,
    reducescatter,
)
from weightbook.distribute._world import local_rank, rank, size

# isort: split
# Not public: for the packages above this one.
from weightbook.distribute._chief import outside_scope as outside_scope
from weightbook.distribute._chief import writes as chief_writes  # noqa: F401
from weightbook.distribute._collectives import gather_rows as gather_rows
from weightbook.distribute._external import StandIn as StandIn
from weightbook.distribute._external import State as ExternalState  # noqa: F401
from weightbook.distribute._external import states as external_states  # noqa: F401
from weightbook.distribute._fit import conduct as prepare_if_distributed  # noqa: F401
from weightbook.distribute._meeting import Part as Part
from weightbook.distribute._meeting import meet as meet
from weightbook.distribute._meeting import on_worker as on_worker
from weightbook.distribute._replica_local import replica_local_variable as replica_local_variable
from weightbook.distribute._replica_local import scope_of as scope_of
from weightbook.distribute._replica_local import update_each_replica as update_each_replica
from weightbook.distribute._wire import all_to_all as all_to_all
from weightbook.distribute._wire import reduce as reduce_across_workers  # noqa: F401
from weightbook.distribute._world import World as World
from weightbook.distribute._world import lost_message as lost_worker_message  # noqa: F401
from weightbook.distribute._world import of as world_of  # noqa: F401
from weightbook.distribute._world import timeout as worker_timeout  # noqa: F401

__all__ = [
    "Adasum",
    "Average",
    "CheckpointedEvaluator",
    "Compression",
    "Max",
    "Min",
    "Product",
    "Sum",
    "allgather",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_variables",
    "grouped_allreduce",
    "init",
    "keras",
    "local_rank",
    "prepare",
    "rank",
    "reducescatter",
    "size",
]
