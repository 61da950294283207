"""Each kernel beside a copy of its input, and beside the search that tfmot uses."""

import argparse
import timeit

import _common
import numpy as np
import tensorflow as tf

from weightbook import kernels


def milliseconds(function, *arguments, repeats):
    function = tf.function(function)
    function(*arguments)
    return 1e3 * np.median(timeit.repeat(lambda: function(*arguments), number=1, repeat=repeats))


def distance_table(values, centroids):
    return tf.argmin(tf.abs(values[..., None] - centroids), -1)


def row(values, k, axis, repeats):
    channels = [] if axis is None else [values.shape[axis]]
    # Quantiles of a wider normal are close to the optimal centroids.
    wider = np.random.default_rng(0).normal(0, 3**0.5, 10**6)
    quantiles = np.quantile(wider, (np.arange(k) + 0.5) / k)
    centroids = tf.constant(np.broadcast_to(quantiles, [*channels, k]), tf.float32)
    indices = kernels.nearest_centroid(values, centroids, axis)
    jobs = [
        (lambda v, c: kernels.nearest_centroid(v, c, axis), values, centroids),
        (lambda i, c: kernels.gather_centroids(i, c, axis), indices, centroids),
        (lambda g, i: kernels.centroid_gradient(g, i, k, axis), values, indices),
    ]
    copy = milliseconds(tf.negative, values, repeats=repeats)
    times = [milliseconds(*job, repeats=repeats) for job in jobs]
    if k <= 16:  # Its table takes 4 GB at k=256.
        times.append(milliseconds(distance_table, values, centroids, repeats=3))
    cells = [f"{time:.1f} ms ({time / copy:.1f}x)" for time in times]
    _common.print_row(f"k={k}" + " per channel" * len(channels), f"{copy:.1f} ms", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048, help="the side of the square matrix")
    parser.add_argument("--repeats", type=int, default=30)
    arguments = parser.parse_args()

    values = tf.random.stateless_normal([arguments.width] * 2, [0, 0])
    _common.print_machine()
    _common.print_header("", "copy", "nearest", "gather", "gradient", "nearest, by table")
    for axis in None, -1:
        for k in 16, 256:
            row(values, k, axis, arguments.repeats)


if __name__ == "__main__":
    main()
