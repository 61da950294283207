"""Magnitude pruning, with the names and arguments of `tfmot.sparsity.keras`."""

from weightbook.pruning._callbacks import PruningSummaries, UpdatePruningStep
from weightbook.pruning._policies import PruneForLatencyOnXNNPack, PruningPolicy
from weightbook.pruning._prune import prune_low_magnitude, prune_scope, step, strip_pruning
from weightbook.pruning._schedules import ConstantSparsity, PolynomialDecay, PruningSchedule
from weightbook.pruning._selection import PrunableLayer
from weightbook.pruning._wrapper import sparsity

__all__ = [
    "ConstantSparsity",
    "PolynomialDecay",
    "PrunableLayer",
    "PruneForLatencyOnXNNPack",
    "PruningPolicy",
    "PruningSchedule",
    "PruningSummaries",
    "UpdatePruningStep",
    "prune_low_magnitude",
    "prune_scope",
    "sparsity",
    "step",
    "strip_pruning",
]
