"""Recognizes a tensor of one graph among those of another, whatever its name and layout there."""

import numpy as np

_QUANTILES = np.linspace(0, 1, 17)
# The share of a tensor's largest value by which float32 arithmetic in another order may move it.
_TOLERANCE = 1e-3


def profile(tensor: np.ndarray) -> list[float] | None:
    """The size and some quantiles of a tensor of numbers."""
    if not tensor.size or tensor.dtype.kind not in "biuf":
        return None
    return [tensor.size, *np.quantile(tensor.astype(float), _QUANTILES, method="lower").tolist()]


def has_match(wanted: list[float], others: list[list[float]]) -> bool:
    tolerance = _TOLERANCE * np.abs(np.nan_to_num(wanted[1:], posinf=0, neginf=0)).max()
    return any(
        other[0] == wanted[0] and np.allclose(other, wanted, 0, tolerance, equal_nan=True)
        for other in others
    )
