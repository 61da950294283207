"""Notices workers that hold different weights or read different batches.

`guard` decides when to look, and each of the other modules makes one comparison.
"""
