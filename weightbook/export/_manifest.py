"""Checks on what a file says about itself, shared by the packed file and the checkpoint."""

import contextlib
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from weightbook import _codebooks
from weightbook._codebooks import MAX_CLUSTERS, Codebook

FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")


class Damaged(Exception):
    """What is wrong with a file. `reading` adds the file's name."""


def require(condition: Any, cause: str) -> None:
    if not condition:
        raise Damaged(cause)


@contextlib.contextmanager
def reading(path: str, *library_errors: type[Exception]) -> Iterator[None]:
    """Reports any failure to make sense of a file as damage to it."""
    malformed = KeyError, IndexError, TypeError, AttributeError, OverflowError, RecursionError
    caught: tuple[type[Exception], ...] = (Damaged, zlib.error, *library_errors, *malformed)
    try:
        yield
    except caught as error:
        cause = str(getattr(error, "message", error))[:300]
        if isinstance(error, malformed):
            cause = f"its manifest is malformed ({type(error).__name__}: {cause})"
        raise ValueError(f"{path} is damaged: {cause}. Copy or save it again.") from error


def check_version(path: str, version: Any, newest: int) -> None:
    require(type(version) is int and version >= 1, "it has no valid format version")
    if version > newest:
        raise ValueError(
            f"{path} has format version {version}, and this weightbook reads up to {newest}. "
            "Upgrade weightbook."
        )


def entry_of(key: str, variable: Any) -> dict[str, Any]:
    """What `header` reads."""
    return {"key": key, "shape": list(variable.shape), "dtype": variable.dtype}


def header(entry: Mapping[str, Any]) -> tuple[str, tuple[int, ...], str]:
    """The key, shape and type of a weight."""
    key, shape, dtype = entry["key"], tuple(entry["shape"]), entry["dtype"]
    require(isinstance(key, str) and isinstance(dtype, str), "a weight has no key or type")
    sizes = len(shape) <= 32 and all(type(n) is int and n >= 0 for n in shape)
    require(sizes and math.prod(shape) < 2**48, f"{key} claims the shape {shape[:32]}")
    return key, shape, dtype


def axis(entry: Mapping[str, Any]) -> tuple[int, ...] | None:
    if entry["axis"] is None:
        return None
    key, shape, _ = header(entry)
    axes = tuple(entry["axis"])
    in_a_run = axes and axes == tuple(range(axes[0], axes[0] + len(axes)))
    whole = all(type(a) is int and 0 <= a < len(shape) for a in axes)
    require(in_a_run and whole, f"{key} claims the axes {axes}")
    return axes


def codebook(entry: Mapping[str, Any], centroids: np.ndarray, indices: Any) -> Codebook:
    """Joins the parts of a codebook, if they fit each other and the entry."""
    key, shape, dtype = header(entry)
    axes = axis(entry)
    channels = () if axes is None else (_codebooks.layout(shape, axes)[1],)
    fits = centroids.ndim == len(channels) + 1 and centroids.shape[:-1] == channels
    require(fits and dtype in FLOAT_TYPES, f"the centroids of {key} do not fit it")
    k = centroids.shape[-1]
    require(indices.shape == shape and indices.size, f"the indices of {key} do not fit it")
    require(indices.max() < k <= MAX_CLUSTERS, f"an index of {key} is beyond its centroids")
    return Codebook(centroids.astype(dtype, copy=False), indices, axes)
