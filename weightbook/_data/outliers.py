"""Finds absurd values in calibration data, such as a missing reading stored as 1e6.

Calibration sums squares, so one such value would outweigh all the other inputs together.
"""

import warnings
from typing import Any

import keras
import numpy as np

# A value is absurd if it is this many times as large as the ordinary ones at its last axis.
_FACTOR = 50
# The ordinary size is the one that this share of the inputs keep to.
_ORDINARY_SHARE = 0.95
# If more inputs than this share have such a value, the data simply has long tails.
_MAX_ABSURD_SHARE = 0.1


def clipped(batches: list[Any], name: str) -> list[Any]:
    """The batches, with any absurd floats cut to the largest ordinary ones. It warns if it cuts."""
    inputs = zip(*map(keras.tree.flatten, batches), strict=True)
    leaves = zip(*(_clipped(list(each), name) for each in inputs), strict=True)
    return [keras.tree.pack_sequence_as(b, list(x)) for b, x in zip(batches, leaves, strict=True)]


def _clipped(parts: list[Any], name: str) -> list[Any]:
    """For one input of the model, in parts."""
    is_dense = hasattr(parts[0], "__array__") and not hasattr(parts[0], "row_splits")
    if not is_dense or np.asarray(parts[0]).dtype.kind != "f":
        return parts
    arrays = [np.asarray(part) for part in parts]
    # The last axis usually counts features, each in its own unit. One that varies does not.
    widths = {array.shape[1:][-1:] for array in arrays}
    (width,) = (widths.pop() if len(widths) == 1 else ()) or (1,)
    if not width:
        return parts
    peaks = np.concatenate([np.abs(a).reshape(len(a), -1, width).max(1, initial=0) for a in arrays])
    ordinary = np.quantile(peaks, _ORDINARY_SHARE, 0, method="lower").astype(np.float64)
    # A feature that is small or nearly always zero says little, so the others speak for it.
    overall = np.quantile(peaks.max(1), _ORDINARY_SHARE, method="lower")
    ordinary = np.where(ordinary > 0, np.maximum(ordinary, np.median(ordinary)), overall)
    is_absurd = peaks > _FACTOR * ordinary
    rows = np.flatnonzero(is_absurd.any(1))
    if not overall or not 0 < len(rows) <= max(1, _MAX_ABSURD_SHARE * len(peaks)):
        return parts
    limits = np.maximum(np.where(is_absurd, 0, peaks).max(0), ordinary).astype(peaks.dtype)
    row, feature = np.unravel_index(np.argmax(peaks / ordinary), peaks.shape)
    warnings.warn(
        f"{name} has values far beyond the rest in {len(rows)} of its {len(peaks)} inputs: input "
        f"{row} has one of size {peaks[row, feature]:.3g}, where {ordinary[feature]:.3g} is usual. "
        "They were cut to the usual range. Correct those inputs, or leave them out.",
        stacklevel=2,
    )
    return [array.clip(-limits, limits) for array in arrays]
