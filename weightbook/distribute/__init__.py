"""Training on many devices and machines: `fit`, Horovod's collectives and a resumable evaluator."""

from weightbook.distribute import keras
from weightbook.distribute._cluster.join import init
from weightbook.distribute._cluster.world import local_rank, rank, size
from weightbook.distribute._collectives.allreduce import allreduce, grouped_allreduce, reducescatter
from weightbook.distribute._collectives.reduction import (
    Adasum,
    Average,
    Compression,
    Max,
    Min,
    Product,
    Sum,
)
from weightbook.distribute._collectives.transfer import (
    allgather,
    alltoall,
    barrier,
    broadcast,
    broadcast_variables,
)
from weightbook.distribute._evaluation.evaluator import CheckpointedEvaluator
from weightbook.distribute._evaluation.vocabularies import Vocabularies
from weightbook.distribute._training.trainer import prepare

# isort: split
# Not public. For any package that creates, copies or saves a model that may be distributed:
from weightbook.distribute._cluster.chief import chief_writes as chief_writes
from weightbook.distribute._cluster.chief import outside_scope as outside_scope
from weightbook.distribute._cluster.external_state import ExternalState as ExternalState
from weightbook.distribute._cluster.external_state import StandIn as StandIn
from weightbook.distribute._cluster.external_state import external_states as external_states
from weightbook.distribute._cluster.variables import assign_each_replica as assign_each_replica
from weightbook.distribute._cluster.variables import (
    replica_local_variable as replica_local_variable,
)
from weightbook.distribute._cluster.variables import scatter_in_replica as scatter_in_replica
from weightbook.distribute._cluster.variables import scope_of as scope_of
from weightbook.distribute._training.trainer import prepare_if_distributed as prepare_if_distributed
from weightbook.distribute._training.unprepared import check_prepared as check_prepared

# isort: split
# Not public. For state that is partitioned over the workers:
from weightbook.distribute._cluster.world import World as World
from weightbook.distribute._cluster.world import has_other_workers as has_other_workers
from weightbook.distribute._cluster.world import lost_worker_message as lost_worker_message
from weightbook.distribute._cluster.world import worker_timeout as worker_timeout
from weightbook.distribute._cluster.world import world_of as world_of
from weightbook.distribute._collectives.collective_ops import (
    reduce_across_workers as reduce_across_workers,
)
from weightbook.distribute._collectives.exchange import Exchange as Exchange
from weightbook.distribute._collectives.rendezvous import on_worker as on_worker
from weightbook.distribute._collectives.rows import gather_rows as gather_rows

# isort: split
# Not public. For Horovod's modules, and for state of which each process has a copy:
from weightbook.distribute._cluster.ranks import init_ranks as init_ranks
from weightbook.distribute._cluster.ranks import (
    join_when_tensorflow_starts as join_when_tensorflow_starts,
)
from weightbook.distribute._cluster.world import entered as entered
from weightbook.distribute._collectives.collective_ops import turn as turn
from weightbook.distribute._collectives.reduction import ReduceOp as ReduceOp
from weightbook.distribute._collectives.rendezvous import MismatchError as MismatchError
from weightbook.distribute._collectives.transfer import SplitsError as SplitsError
from weightbook.distribute._collectives.transfer import allgather_bytes as allgather_bytes
from weightbook.distribute._collectives.transfer import broadcast_bytes as broadcast_bytes
from weightbook.distribute._collectives.transfer import grouped_allgather as grouped_allgather
from weightbook.distribute._training.optimizers import optimizers_of as optimizers_of

__all__ = [
    "Adasum",
    "Average",
    "CheckpointedEvaluator",
    "Compression",
    "Max",
    "Min",
    "Product",
    "Sum",
    "Vocabularies",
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
