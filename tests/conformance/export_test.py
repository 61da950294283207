"""Every model through every exporter, clustered and stripped."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.conformance import models
from tests.export import runtimes
from weightbook.clustering import codebooks


def clustered_and_stripped(case, **options):
    """A model whose stored indices are out of date, its stripped copy, and a batch."""
    source, x = case.build()
    clustered = wb.cluster_weights(source, 3, **options)
    for key in case.keys:
        latent = helpers.by_key(clustered)[key]
        latent.assign(-latent)
    return clustered, wb.strip_clustering(clustered), x


def signature_for(case, x):
    return None if case.stock else [tf.TensorSpec([None, *x.shape[1:]], x.dtype)]


@parameterized.named_parameters(*models.NAMED)
class ExportTest(helpers.TestCase):
    def test_checkpoint(self, case):
        clustered, stripped, x = clustered_and_stripped(case)
        prefix = helpers.temp_dir(self) / "model"
        for model in clustered, stripped:
            wb.export.save_checkpoint(model, prefix)
            names = [name for name, _ in tf.train.list_variables(str(prefix))]
            self.assertContainsSubset([f"{key}/indices" for key in case.keys], names)
            plain = case.build()[0]
            for target in wb.cluster_weights(plain, 3), plain:
                wb.export.restore_checkpoint(target, prefix)
                self.assertAllClose(target(x), clustered(x), atol=1e-6)
            self.assertSameBits(plain, stripped)

    def test_packed(self, case):
        clustered, stripped, x = clustered_and_stripped(case, cluster_per_channel=True)
        path = helpers.temp_dir(self) / "model.safetensors"
        for model in stripped, clustered:
            wb.export.save_packed(model, path)
            for loaded in wb.export.load_packed(path), wb.export.load_packed(path, case.build()[0]):
                self.assertIs(type(loaded), type(stripped))
                self.assertSameBits(loaded, stripped)
                self.assertAllClose(loaded(x), clustered(x), atol=1e-6)

        again = wb.export.load_packed(path, clustered=True)
        self.assertEqual(list(codebooks(again)), list(codebooks(clustered)))
        for key, book in codebooks(clustered).items():
            self.assertAllEqual(codebooks(again)[key].centroids, book.centroids)
            self.assertAllEqual(codebooks(again)[key].dense(), book.dense())
        losses = helpers.train(again, x, 3, keras.optimizers.Adam(1e-3))
        self.assertLess(losses[-1], losses[0])

    def test_saved_model(self, case):
        clustered, stripped, x = clustered_and_stripped(case)
        expected, path = clustered(x), helpers.temp_dir(self) / "saved"
        signature = signature_for(case, x)
        for model in clustered, stripped:
            wb.export.save_saved_model(model, path, input_signature=signature)
            loaded = tf.saved_model.load(str(path))
            self.assertAllClose(loaded.serve(x), expected, atol=1e-5)
            runtimes.assert_saved_model_compressed(self, path)
            self.assertEmpty(loaded.state)  # No latent or dense weight came along.
            self.assertAllClose(model(x), expected, atol=1e-6)

    def test_litert(self, case):
        clustered, stripped, x = clustered_and_stripped(case)
        path = helpers.temp_dir(self) / "model.tflite"
        for model in clustered, stripped:
            with helpers.packing_everything():
                wb.export.save_litert(model, path)
            runtimes.assert_compressed(self, path, case.keys)
            expected = keras.tree.flatten(clustered(x))
            self.assertAllClose(runtimes.run_litert(path, x), expected, atol=1e-5)

    def test_onnx(self, case):
        clustered, _, x = clustered_and_stripped(case, cluster_per_channel=True)
        path = helpers.temp_dir(self) / "model.onnx"
        wb.export.save_onnx(clustered, path, input_signature=signature_for(case, x))
        runtimes.assert_compressed(self, path, case.keys)
        outputs = list(runtimes.run_onnx(path, x).values())
        self.assertAllClose(outputs, keras.tree.flatten(clustered(x)), atol=1e-5)

    def test_grids_in_both_runtimes(self, case):
        source, x = case.build()
        small = wb.compress(source, bits=4, runtime="litert", calibration_data=x, tuning_steps=2)
        folder, signature = helpers.temp_dir(self), signature_for(case, x)
        wb.export.save_onnx(small, folder / "m.onnx", input_signature=signature)
        wb.export.save_litert(small, folder / "m.tflite", input_signature=signature)
        for name in "m.onnx", "m.tflite":
            runtimes.assert_compressed(self, folder / name, case.keys)
        in_onnx = runtimes.run_onnx(folder / "m.onnx", x).values()
        for outputs in in_onnx, runtimes.run_litert(folder / "m.tflite", x):
            for actual, expected in zip(outputs, keras.tree.flatten(small(x)), strict=True):
                self.assertLess(runtimes.error(actual, expected), 0.03)


_RUN_WITHOUT_WEIGHTBOOK = """
import sys
sys.modules["weightbook"] = None
import numpy as np, tensorflow as tf
from tests.export import runtimes
x, expected = np.load("x.npy"), np.load("expected.npy")
np.testing.assert_allclose(runtimes.run_litert("model.tflite", x)[0], expected, atol=1e-5)
loaded = tf.saved_model.load("saved")
np.testing.assert_allclose(loaded.serve(x), expected, atol=1e-5)
# The way of TensorFlow Serving.
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    graph = tf.compat.v1.saved_model.load(session, ["serve"], "saved")
    signature = graph.signature_def["serving_default"]
    (feed,), (fetch,) = signature.inputs.values(), signature.outputs.values()
    np.testing.assert_allclose(session.run(fetch.name, {feed.name: x}), expected, atol=1e-5)
print("same")
"""


class StockRuntimesTest(helpers.TestCase):
    def test_the_files_run_without_weightbook(self):
        directory = helpers.temp_dir(self)
        clustered, _, x = clustered_and_stripped(models.BY_NAME["subclassed"])
        with helpers.packing_everything():
            wb.export.save_litert(clustered, directory / "model.tflite")
        wb.export.save_saved_model(clustered, directory / "saved")
        np.save(directory / "x.npy", x)
        np.save(directory / "expected.npy", clustered(x))
        result = helpers.python("-c", _RUN_WITHOUT_WEIGHTBOOK, cwd=directory)
        self.assertEqual(result.stdout, "same\n")


if __name__ == "__main__":
    tf.test.main()
