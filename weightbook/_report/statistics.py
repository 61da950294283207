"""Measures what clustering did to a weight.

These figures need the latent values, the floats that were rounded to centroids. A packed file
leaves those out, and so it stores the figures in each weight's entry.
"""

import math
from typing import Any

import numpy as np

from weightbook import _codebooks
from weightbook._codebooks import blockwise

# Six pixels each in the page's plots, and few enough to add little to a file.
_BINS = 48


def weight_statistics(
    latent: np.ndarray, codebook: _codebooks.Codebook | None, has_latent: bool
) -> dict[str, Any]:
    """The codebook's relative RMS `error`, and a `histogram` of the latent values.

    A stripped model has lost its latent values. Its error is then not known, rather than zero.
    """
    flat = latent.reshape(-1)
    low, high = float(flat.min()), float(flat.max())
    if not math.isfinite(high - low):
        return {"error": None, "histogram": None}
    counts, squares, squared_error = np.zeros(_BINS, np.int64), 0.0, 0.0
    for part in blockwise.slices(flat.size):
        values = flat[part].astype(np.float64)
        bins = ((values - low) * (_BINS / (high - low or 1))).astype(np.intp)
        counts += np.bincount(np.minimum(bins, _BINS - 1), minlength=_BINS)
        squares += float(np.square(values).sum())
    if has_latent and codebook is not None:
        for block, decoded in _codebooks.decode_blocks(codebook):
            errors = flat[block.flat].astype(np.float64) - decoded.ravel().astype(np.float64)
            squared_error += float(np.square(errors).sum())
    known = has_latent and squares and math.isfinite(squared_error)
    return {
        "error": float(f"{math.sqrt(squared_error / squares):.4g}") if known else None,
        "histogram": {"low": low, "high": high, "counts": counts.tolist()},
    }
