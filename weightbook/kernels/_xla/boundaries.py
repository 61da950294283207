"""Sorts each codebook, and finds the boundaries between neighbouring centroids."""

import numpy as np
import tensorflow as tf


def sorted_bounds(codebooks: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """The order of each codebook's centroids, and the midpoints between them in `dtype`.

    The midpoints are rounded so that comparing a value with them gives exactly the result of
    comparing its distances to the centroids, ties included.

    Returns:
        `order` and `bounds`, both shaped as `codebooks`. Centroid `order[j]` is nearest
        to the values in `(bounds[j - 1], bounds[j]]`. The last bound is infinite.
    """
    # A CPU flushes subnormal numbers to zero and a GPU does not. Counting them as zero here makes
    # the result the same on both.
    tiny = np.finfo(dtype.as_numpy_dtype).tiny
    exact = tf.cast(codebooks, tf.float64)
    exact = tf.where(tf.abs(exact) < float(tiny), tf.zeros_like(exact), exact)
    infinity = tf.constant(np.inf, tf.float64)
    exact, order = _sort(tf.where(tf.math.is_nan(exact), infinity, exact))
    # A repeated centroid never wins against its first copy, so it moves to the end.
    repeated = tf.pad(exact[:, 1:] == exact[:, :-1], [[0, 0], [1, 0]])
    exact, reorder = _sort(tf.where(repeated, infinity, exact))
    order = tf.gather(order, reorder, batch_dims=1)

    midpoints = exact[:, :-1] / 2 + exact[:, 1:] / 2
    bounds = tf.cast(midpoints, dtype)
    rounded = tf.cast(bounds, tf.float64)
    # A value equal to a bound goes to the smaller centroid. That is wrong if the bound was rounded
    # up, or if it is a tie and the larger centroid has the lower index. Lower such bounds.
    tie_goes_up = (rounded == midpoints) & (order[:, 1:] < order[:, :-1]) & (midpoints < infinity)
    below = tf.math.nextafter(bounds, tf.fill(tf.shape(bounds), tf.constant(-np.inf, dtype)))
    bounds = tf.where((rounded > midpoints) | tie_goes_up, below, bounds)
    # A bound near zero must keep all the subnormal values on the side where zero belongs.
    integer = np.dtype(f"i{dtype.size}").type  # NumPy 1 would widen the difference with a plain 1.
    largest_subnormal = tf.bitcast(tiny.view(integer) - integer(1), dtype)
    zero_goes_up = (midpoints < 0) | ((midpoints == 0) & tie_goes_up)
    beside_zero = tf.where(zero_goes_up, -tiny, largest_subnormal)
    bounds = tf.where(tf.abs(bounds) < tiny, beside_zero, bounds)
    return order, tf.pad(bounds, [[0, 0], [0, 1]], constant_values=np.inf)


def _sort(rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    # XLA orders -0.0 before 0.0, which would put the higher index of two zeros first.
    rows = tf.where(rows == 0, tf.zeros_like(rows), rows)
    negated, order = tf.math.top_k(-rows, rows.shape[-1])
    return -negated, order
