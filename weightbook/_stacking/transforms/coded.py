"""Keeps an entropy-coded weight within its bytes, if training has changed only a few integers."""

import warnings

import numpy as np

from weightbook import _packed_file
from weightbook._codebooks import NUMPY, Codebook
from weightbook._stacking.transforms.grid import GridWeight

# How far each value may be pulled towards zero, in steps of the grid. The least that is enough is
# taken. Up to a half, it only moves values that training has left between two integers.
_PULLS = np.concatenate([np.linspace(0, 0.5, 33)[1:-1], np.geomspace(0.51, 128, 64)])
# Moving a larger share of a weight's integers may show in the model's accuracy.
_HARMLESS_SHARE = 0.01


def keep_within_bytes(clustered: GridWeight) -> None:
    """Rounds the least certain values towards zero, if a few of them bring it to `max_bytes`."""
    settings, spec = clustered.settings, clustered.spec
    if not settings.max_bytes:
        return
    trained = clustered.codebook()
    if (size := _packed_file.encode_coded(trained).size) <= settings.max_bytes:
        return
    arrays, latent = trained.arrays, np.asarray(clustered.source.final_values())
    exact = spec.remove_column_factors(arrays, latent, NUMPY) / arrays["grid_scales"]

    def pulled(pull: float) -> Codebook:
        integers = np.sign(exact) * np.rint((np.abs(exact) - np.float32(pull)).clip(0, 127))
        return trained.with_arrays(indices=(integers + spec.zero_index).astype(np.uint8))

    low, high = 0, len(_PULLS) - 1
    while low < high:
        middle = (low + high) // 2
        fits = _packed_file.encode_coded(pulled(_PULLS[middle])).size <= settings.max_bytes
        low, high = (low, middle) if fits else (middle + 1, high)
    fitting = pulled(_PULLS[low])
    moved = fitting.indices != trained.indices
    if moved.mean() > _HARMLESS_SHARE:
        warnings.warn(
            f"Training grew {clustered.weight.key} from {settings.max_bytes:,} to {size:,} bytes, "
            "so its packed file is larger by as much. For the old size, compress the stripped "
            "model again, train at a lower rate, or use entropy_coding=False.",
            stacklevel=2,
        )
    else:
        clustered.weight.variable.assign(np.where(moved, fitting.dense(), latent))
