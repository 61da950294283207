"""Weights whose centroids are integers, times a scale."""

import numpy as np

from weightbook._codebooks.ops import NUMPY
from weightbook._codebooks.scheme import CODED
from weightbook._codebooks.spec import Arrays, Spec, layout, remove_column_factors

GRID_BITS = 2, 4, 8
# Runtimes refuse a scale of zero. This is the smallest float16 above it.
MIN_GRID_SCALE = 2.0**-24


def coded_spec(shape: tuple[int, ...], axis: tuple[int, ...] | None) -> Spec:
    return Spec.of(CODED, shape, "float32", axis)


def nearest_on_grid(spec: Spec, arrays: Arrays, values: np.ndarray) -> np.ndarray:
    """The indices that come nearest to `values`, with the scales in `arrays`."""
    shape, scales_shape = spec.split_shapes
    values = remove_column_factors(spec, arrays, values, NUMPY).reshape(shape)
    integers = np.rint(values / arrays["grid_scales"].astype(np.float32).reshape(scales_shape))
    integers = np.clip(np.nan_to_num(integers), *spec.integer_range)
    return (integers + spec.zero_index).astype(np.uint8).reshape(spec.shape)


def channels_first(array: np.ndarray, axis: tuple[int, ...] | None) -> np.ndarray:
    """A weight, or its indices or scales, as the matrix `[channels, columns]`."""
    rows = array.reshape(layout(array.shape, axis)).swapaxes(0, 1)
    return rows.reshape(len(rows), -1)
