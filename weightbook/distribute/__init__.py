"""Training on many devices and machines: `fit`, Horovod's collectives and a resumable evaluator."""

from weightbook.distribute import keras
from weightbook.distribute._cluster.join import init
from weightbook.distribute._cluster.world import local_rank, rank, size
from weightbook.distribute._collectives import reduction as _reduction
from weightbook.distribute._collectives.allreduce import allreduce, grouped_allreduce, reducescatter
from weightbook.distribute._collectives.reduction import *  # noqa: F403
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

__all__ = [
    "CheckpointedEvaluator",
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
__all__ += _reduction.__all__
