"""Notices workers that hold different weights or read different batches.

`guard` decides when to look, and `weights` and `batches` each make one comparison.
"""
