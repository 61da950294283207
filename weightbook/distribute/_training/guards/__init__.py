"""Notices workers that hold different weights or read different batches.

`guard` decides when to look, and `weights` and `batches` each make one comparison.
"""

from weightbook.distribute._training.guards.batches import warn_of_different_batches
from weightbook.distribute._training.guards.guard import Guard, check_lengths
from weightbook.distribute._training.guards.weights import take_chiefs_weights

__all__ = ["Guard", "check_lengths", "take_chiefs_weights", "warn_of_different_batches"]
