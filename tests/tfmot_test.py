"""One script gives the same results on tfmot and on weightbook."""

import os

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests import helpers


class TfmotTest(helpers.TestCase):
    def run_script(self, package, library):
        path = os.path.join(self.get_temp_dir(), f"{library}.npz")
        helpers.python("-m", f"tests.{package}.tfmot_script", library, path)
        return dict(np.load(path))

    @parameterized.parameters(
        ("clustering", "KMEANS_PLUS_PLUS AVG centroid gradient 1"),
        ("quantization", "kernel pruned by blocks"),
    )
    def test_names_outputs_and_gradients_agree(self, package, one_result):
        theirs, ours = self.run_script(package, "tfmot"), self.run_script(package, "weightbook")
        self.assertContainsSubset(theirs.pop("api"), ours.pop("api"))
        self.assertCountEqual(ours, theirs)
        self.assertIn(one_result, theirs)
        for name, expected in theirs.items():
            self.assertAllClose(ours[name], expected, atol=2e-5, rtol=1e-4, msg=name)


if __name__ == "__main__":
    tf.test.main()
