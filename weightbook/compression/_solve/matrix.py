"""A weight as the float32 matrix `[columns, channels]` that fitting and `compensation` work on."""

import numpy as np

from weightbook import _codebooks
from weightbook._model import Weight
from weightbook.compression._measure.calibration import Curvature

# A weight has dozens of choices, so their losses are estimated on at most this many channels.
_SAMPLED_CHANNELS = 96
# Values are divided by their column's scale, so that of a constant column must not be zero.
_MIN_COLUMN_SCALE = 0.01


def read(weight: Weight, channels: np.ndarray | slice = slice(None)) -> np.ndarray:
    """The weight's values. They are read again each time, so that no copy stays in memory."""
    layout = _codebooks.layout(weight.shape, weight.channel_axes)
    rows = weight.values().reshape(layout).swapaxes(0, 1)[channels]
    return np.ascontiguousarray(rows.reshape(len(rows), -1).T, np.float32)


def in_shape(matrix: np.ndarray, shape: tuple[int, ...], weight: Weight) -> np.ndarray:
    """Undoes the rearranging of `read`, for an array that has the weight's channels."""
    return _codebooks.from_channels(matrix.T, shape, weight.channel_axes)


def wants_column_factors(weight: Weight, curvature: Curvature) -> bool:
    """Whether each column should have a scale and an offset.

    The rows of an embedding share a large mean, and a few of its columns are far larger than the
    rest. Centroids would be wasted on both. But an offset would move the zeros of a pruned weight.
    """
    return weight.is_looked_up and not curvature.keeps_zeros


def column_factors(matrix: np.ndarray) -> np.ndarray:
    """`[2, columns]`: each column's deviation relative to the others', and its mean."""
    deviations = matrix.std(1)
    scales = np.maximum(deviations / (deviations.mean() or 1), _MIN_COLUMN_SCALE)
    return np.stack([scales, matrix.mean(1)])


def without_factors(matrix: np.ndarray, factors: np.ndarray | None) -> np.ndarray:
    return matrix if factors is None else (matrix - factors[1, :, None]) / factors[0, :, None]


def best_trials(losses: np.ndarray) -> np.ndarray:
    """Takes `[trials, channels]`, and gives the flat position of each channel's least loss.

    Most of the time for a narrow matrix goes to Python's loop over the columns, so trials are
    rounded side by side, as one wide matrix.
    """
    return losses.argmin(0) * losses.shape[1] + np.arange(losses.shape[1])


def sample_channels(sensitivities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some channels, and how many each one stands for. It is the same sample in every run."""
    count = len(sensitivities)
    if count <= _SAMPLED_CHANNELS:
        return np.arange(count), np.ones(count)
    # Half by sensitivity, since a few channels can make most of the loss, and half evenly.
    chances = (sensitivities / sensitivities.sum() + 1 / count) / 2
    quantiles = (np.arange(_SAMPLED_CHANNELS) + 0.5) / _SAMPLED_CHANNELS
    drawn = np.searchsorted(np.cumsum(chances), quantiles)
    channels, times = np.unique(drawn, return_counts=True)
    return channels, times / (_SAMPLED_CHANNELS * chances[channels])
