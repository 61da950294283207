"""Codebooks that groups of channels share, on the XLA path, against NumPy."""

import contextlib

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests import helpers
from weightbook._base import flags
from weightbook.kernels._codebook_tensors import Codebooks


class GroupsTest(tf.test.TestCase, parameterized.TestCase):
    def check(self, shape, axis, k):
        rng = np.random.default_rng(k)
        values, centroids = helpers.normal(*shape), helpers.normal(3, k, seed=1)
        groups, scales = rng.integers(3, size=shape[axis]), rng.uniform(0.5, 2, shape[axis])
        scales = scales.astype("float32")
        grouped = Codebooks(tf.constant(centroids), axis, *map(tf.constant, (groups, scales)))
        indices, snapped = grouped.snap(tf.constant(values))

        def as_rows(array):
            return np.moveaxis(np.asarray(array), axis, 0).reshape(shape[axis], -1)

        table = centroids[groups] * scales[:, None]
        self.assertAllEqual(as_rows(snapped), np.take_along_axis(table, as_rows(indices), 1))
        least = np.full(as_rows(values).shape, np.inf)
        for column in table.T:
            least = np.minimum(least, np.abs(as_rows(values) - column[:, None]))
        self.assertAllClose(np.abs(as_rows(values) - as_rows(snapped)), least, 0, 1e-6)
        self.assertAllEqual(grouped.nearest(tf.constant(values)), indices)

        sums = np.zeros((3, k))
        np.add.at(sums, (groups[:, None], as_rows(indices)), as_rows(values) * scales[:, None])
        self.assertAllClose(grouped.gradient(tf.constant(values), indices), sums, 1e-4, 1e-4)

    @helpers.quick
    def test_small(self):
        self.check((7, 9, 3), 1, 4)

    @parameterized.named_parameters(
        ("selects_by_column", (129, 131), 1, 16, True),
        ("selects_by_row", (129, 131), 0, 4, True),
        ("gathers", (33, 17, 31), 1, 256, True),
        ("one_channel", (300_000, 1), 1, 64, True),
        ("blocks_of_rows", (600, 500), 1, 8, False),
        ("blocks_of_channels", (600, 500), 0, 8, False),
    )
    def test_each_search(self, shape, axis, k, compiled):
        with contextlib.nullcontext() if compiled else flags.uncompiled():
            self.check(shape, axis, k)


if __name__ == "__main__":
    tf.test.main()
