"""Notices workers that hold different weights or read different batches.

`guard` decides when to look, and `weights`, `batches` and `lengths` each make one comparison.
"""

from weightbook.distribute._training.guards.batches import warn_of_different_batches
from weightbook.distribute._training.guards.guard import Guard
from weightbook.distribute._training.guards.lengths import check_lengths, padding_to_longest
from weightbook.distribute._training.guards.weights import take_chiefs_weights

__all__ = [
    "Guard",
    "check_lengths",
    "padding_to_longest",
    "take_chiefs_weights",
    "warn_of_different_batches",
]
