"""Finding the codebook of an array from its values alone."""

import numpy as np
from absl.testing import absltest

from tests import helpers
from weightbook._codebooks import Codebook, discovery


@helpers.quick
class DiscoveryTest(absltest.TestCase):
    def test_any_codebook_is_found_bit_for_bit(self):
        rng = np.random.default_rng(0)
        for _ in range(40):
            shape = tuple(rng.integers(10, 70, 3))
            axis = [None, (0,), (1,), (2,)][rng.integers(4)]
            k, dtype = rng.integers(2, 9), rng.choice(["f2", "f4", "f8"])
            centroids = rng.normal(size=[*(shape[a] for a in axis or ()), k]).astype(dtype)
            centroids.flat[:2] = [[0.0, -0.0], [np.nan, np.inf], [1, 1]][rng.integers(3)]
            source = Codebook(centroids, rng.integers(k, size=shape), axis)
            found = discovery.find_codebook(source.dense(), [(0,), (1,), (2,)])
            self.assertEqual(found.dense().tobytes(), source.dense().tobytes())
            self.assertLessEqual(found.nbytes, source.nbytes)

    def test_ordinary_weights_have_none(self):
        for dtype in "f2", "f4":
            values = helpers.normal(900, 900).astype(dtype)
            self.assertIsNone(discovery.find_codebook(values, [(0,), (1,)]))


if __name__ == "__main__":
    absltest.main()
