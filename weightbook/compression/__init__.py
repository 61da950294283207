"""Fits a model into a size or error budget with no training, and measures what that lost."""

from weightbook.compression._compare import Comparison, compare
from weightbook.compression._compress import compress
from weightbook.compression._distill import distill
from weightbook.compression._plan import Choice, Plan, plan_of

# isort: split
# Not public: for the packages above this one.
from weightbook.compression._compare import compare_batches as compare_batches
from weightbook.compression._plan import MAX_BITS as MAX_BITS

__all__ = ["Choice", "Comparison", "Plan", "compare", "compress", "distill", "plan_of"]
