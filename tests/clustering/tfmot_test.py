"""One script gives the same results on tfmot and on weightbook."""

import os

import numpy as np
import tensorflow as tf

from tests import helpers


class TfmotTest(helpers.TestCase):
    def run_script(self, library):
        path = os.path.join(self.get_temp_dir(), f"{library}.npz")
        helpers.python("-m", "tests.clustering.tfmot_script", library, path)
        return dict(np.load(path))

    def test_names_outputs_and_gradients_agree(self):
        theirs, ours = self.run_script("tfmot"), self.run_script("weightbook")
        self.assertContainsSubset(theirs.pop("api"), ours.pop("api"))
        self.assertCountEqual(ours, theirs)
        self.assertIn("KMEANS_PLUS_PLUS AVG centroid gradient 1", theirs)
        for name, expected in theirs.items():
            self.assertAllClose(ours[name], expected, atol=2e-5, rtol=1e-4, msg=name)


if __name__ == "__main__":
    tf.test.main()
