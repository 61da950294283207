"""Weighted k-means, against an exact solver."""

import kmeans1d
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests import helpers
from weightbook._kmeans import weighted_centroids


@helpers.quick
class CentroidsTest(helpers.TestCase):
    @parameterized.parameters((500, 4, True), (500, 16, True), (50_000, 16, False))
    def test_weights_count_as_repeats(self, count, k, exact):
        rng = np.random.default_rng(count + k)
        values = rng.standard_t(4, (2, count)).astype("float32")
        repeats = 1 + 3 * (values > 0.5)
        found = weighted_centroids(values, repeats.astype("float32"), k, exact)
        for row, times, centroids in zip(values, repeats, found, strict=True):
            expanded = np.repeat(row, times)
            best = np.array(kmeans1d.cluster(expanded, k).centroids)
            ours, least = (np.square(expanded[:, None] - c).min(1).sum() for c in (centroids, best))
            self.assertLess(ours, least * (1.00001 if exact else 1.02))

    def test_few_distinct_values_are_kept(self):
        values = np.float32([[3, 3, 3, 3, 3], [0, 0.1, 0, 1e6, 0.1]])
        found = weighted_centroids(values, np.ones_like(values), 4)
        self.assertAllEqual(found, np.float32([[3, 3, 3, 3], [0, 0.1, 1e6, 1e6]]))


if __name__ == "__main__":
    tf.test.main()
