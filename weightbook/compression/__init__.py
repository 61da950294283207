"""Fits a model into a size or error budget with no training, and measures what that lost."""

from weightbook.compression._channels.pruning import prune_channels
from weightbook.compression._compare import Comparison, compare
from weightbook.compression._compress import compress
from weightbook.compression._distill import distill
from weightbook.compression._plan import Choice, Plan, plan_of

__all__ = [
    "Choice",
    "Comparison",
    "Plan",
    "compare",
    "compress",
    "distill",
    "plan_of",
    "prune_channels",
]
