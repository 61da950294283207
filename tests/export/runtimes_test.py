"""The checks that other tests rely on must fail on a file of floats."""

import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.export import runtimes

KEYS = ["dense/kernel"]


def clustered():
    return wb.cluster_weights(helpers.sequential((64,), layers.Dense(64, name="dense")), 4)


class AssertCompressedTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.path = helpers.temp_dir(self) / "model"

    @parameterized.parameters(wb.export.save_litert, wb.export.save_onnx)
    def test_it_tells_floats_from_decoded_weights_and_those_from_integers(self, save):
        save(clustered(), self.path, encoding="dense", check=False)
        with self.assertRaisesRegex(AssertionError, "dense/kernel is float"):
            runtimes.assert_compressed(self, self.path, KEYS)

        save(clustered(), self.path, check=False)
        runtimes.assert_compressed(self, self.path, KEYS)
        with self.assertRaisesRegex(AssertionError, "dense/kernel is decoded"):
            runtimes.assert_compressed(self, self.path, KEYS, integer=KEYS)
        with self.assertRaisesRegex(AssertionError, "other/kernel is missing"):
            runtimes.assert_compressed(self, self.path, ["other/kernel"])

    def test_floats_for_micro(self):
        runtimes.skip_without_micro(self)
        options = {"encoding": "micro", "activations": "float", "check": False}
        wb.export.save_litert(clustered(), self.path, **options)
        with self.assertRaisesRegex(AssertionError, "a file for Micro"):
            runtimes.assert_compressed(self, self.path, KEYS)

    def test_a_saved_model_of_floats(self):
        wb.strip_clustering(clustered()).export(str(self.path), verbose=False)
        with self.assertRaises(AssertionError):
            runtimes.assert_saved_model_compressed(self, self.path)


if __name__ == "__main__":
    tf.test.main()
