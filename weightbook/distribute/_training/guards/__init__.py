"""Notices workers that hold different weights or read different batches.

`guard` decides when to look, and each of the other modules makes one comparison.
"""

from weightbook.distribute._training.guards.batches import refuse_different_batches
from weightbook.distribute._training.guards.guard import Guard
from weightbook.distribute._training.guards.lengths import check_lengths, padding_to_longest
from weightbook.distribute._training.guards.weights import take_chiefs_weights

__all__ = [
    "Guard",
    "check_lengths",
    "padding_to_longest",
    "refuse_different_batches",
    "take_chiefs_weights",
]
