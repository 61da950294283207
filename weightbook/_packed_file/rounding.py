"""Rounds centroids to a narrower type, for the `codebook_dtype` of `save_packed`."""

import dataclasses

import numpy as np

CODEBOOK_TYPES = ("float32", "float16", "int8")


@dataclasses.dataclass(frozen=True)
class Rounded:
    """Centroids as they are stored. Integers come with a float32 scale for each codebook."""

    numbers: np.ndarray
    scales: np.ndarray | None = None

    def values(self) -> np.ndarray:
        if self.scales is None:
            return self.numbers
        return self.numbers.astype(np.float32) * self.scales[..., None]


def round_centroids(key: str, centroids: np.ndarray, dtype: str | None) -> Rounded:
    """Rounds a table of centroids to `dtype`, or leaves it as it is if that is None.

    Zero stays zero, and nothing else becomes zero, so a sparse weight keeps exactly its zeros.
    """
    if dtype is None:
        return Rounded(centroids)
    exact = centroids.astype(np.float64)
    limits = np.finfo(np.float32 if dtype == "int8" else np.dtype(dtype))
    if not (np.abs(exact) <= limits.max).all():
        raise ValueError(
            f"{key} has a centroid that {dtype} cannot hold. Leave codebook_dtype out."
        )
    if dtype == "int8":
        scales = np.maximum(np.abs(exact).max(-1) / 127, limits.tiny).astype(np.float32)
        steps = np.rint(exact / scales[..., None])
        return Rounded(
            np.where(steps == 0, np.sign(exact), steps).astype(np.int8), np.array(scales)
        )
    numbers = exact.astype(dtype)
    smallest = (np.sign(exact) * float(limits.smallest_subnormal)).astype(dtype)
    return Rounded(np.where((numbers == 0) & (exact != 0), smallest, numbers))
