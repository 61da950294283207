"""What clustering did to a weight. A packed file keeps this, since it drops the latent values.

A stripped model has lost its latent values, so its error is not known.
"""

import math
from typing import Any

import numpy as np

from weightbook import _codebooks
from weightbook._codebooks import Codebook
from weightbook.export import _read

_BINS = 48


def of_weight(item: _read.ModelWeight, codebook: Codebook) -> dict[str, Any]:
    """`compress` starts the latent values at their centroids, and so notes these beforehand."""
    if "histogram" in item.notes:
        return item.notes
    return statistics(item.latent, codebook, bool(item.clustered)) | item.notes


def statistics(latent: np.ndarray, codebook: Codebook | None, has_latent: bool) -> dict[str, Any]:
    """The relative RMS error of the codebook, and a histogram of the latent values."""
    flat = latent.reshape(-1)
    low, high = float(flat.min()), float(flat.max())
    if not math.isfinite(high - low):
        return {"error": None, "histogram": None}
    counts, error, energy = np.zeros(_BINS, np.int64), 0.0, 0.0
    for part in _codebooks.block_slices(flat.size):
        values = flat[part].astype(np.float64)
        bins = ((values - low) * (_BINS / (high - low or 1))).astype(np.intp)
        counts += np.bincount(np.minimum(bins, _BINS - 1), minlength=_BINS)
        energy += float(np.square(values).sum())
        if codebook is not None:
            error += float(
                np.square(values - _codebooks.decode_block(codebook, part).astype("f8")).sum()
            )
    known = has_latent and energy and math.isfinite(error)
    return {
        "error": float(f"{math.sqrt(error / energy):.4g}") if known else None,
        "histogram": {"low": low, "high": high, "counts": counts.tolist()},
    }
