"""`compare` with an exported file, which runs in its own runtime."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.compression import subjects
from tests.export import runtimes

X = subjects.correlated(50)


def save_keras(model, path):
    wb.strip_clustering(model).save(path)


FORMATS = {
    "litert": ("m.tflite", wb.export.save_litert, "LiteRT"),
    "onnx": ("m.onnx", wb.export.save_onnx, "ONNX Runtime"),
    "saved_model": ("saved", wb.export.save_saved_model, "TensorFlow"),
    "packed": ("m.safetensors", wb.export.save_packed, "TensorFlow"),
    "checkpoint": ("checkpoint", wb.export.save_checkpoint, "TensorFlow"),
    "keras": ("m.keras", save_keras, "TensorFlow"),
}


def two_inputs_and_outputs():
    """Neither the inputs nor the outputs are in the order of their names."""
    z, a = keras.Input((40,), name="z"), keras.Input((40,), name="a")
    joined = layers.Concatenate()([z, 3 * a])
    heads = [layers.Dense(30, name=name)(joined) for name in ("second", "first")]
    return keras.Model([z, a], heads), [helpers.normal(5, 40, seed=i) for i in range(2)]


class CompareFilesTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = helpers.temp_dir(self)

    @parameterized.parameters(*FORMATS)
    def test_an_exact_file_compares_as_its_model_does(self, kind):
        (name, save, runtime), (model, x) = FORMATS[kind], two_inputs_and_outputs()
        clustered, before = wb.cluster_weights(model, 4), model.get_weights()
        save(clustered, self.directory / name)
        found = wb.compare(model, self.directory / name, x, batch_size=3)
        errors = map(runtimes.error, clustered(x), model(x))
        self.assertAllClose(found.error, max(errors), 1e-4)
        files = (path for path in self.directory.rglob("*") if path.is_file())
        self.assertEqual(found.compressed_bytes, sum(path.stat().st_size for path in files))
        word = "faster" if found.latency < found.float_latency else "slower"
        self.assertRegex(str(found), rf"latency .* ms -> .* ms \(.*{word}.*\) in {runtime}\nmemory")
        self.assertGreaterEqual(found.float_bytes, 4 * model.count_params())
        self.assertAllClose(model.get_weights(), before, 0, 0)

    @parameterized.parameters(("micro", False), ("int8", True))
    def test_an_integer_file_is_judged_by_what_it_computes(self, encoding, int8_io):
        model, path = subjects.mlp(), self.directory / "m.tflite"
        report = wb.export.save_litert(
            wb.cluster_weights(model, 16), path, encoding=encoding, calibration_data=X,
            int8_io=int8_io,
        )  # fmt: skip
        labels = np.argmax(model(X), 1)
        found = wb.compare(model, path, X, labels, outputs="logits")
        self.assertEqual(found.runtime, report.runtime)
        if encoding == "micro":
            outputs = runtimes.run_micro(path, X)
            self.assertAllClose(found.error, runtimes.error(outputs, model(X)), 1e-4)
            self.assertEqual(found.memory, report.arena_bytes)
        self.assertBetween(found.error, 0.02, 0.25)
        self.assertAllClose(found.metrics["accuracy"], (1, found.agreement))

    def test_files_that_cannot_be_compared(self):
        model, path = subjects.mlp(), self.directory / "m.tflite"
        wb.export.save_litert(wb.cluster_weights(two_inputs_and_outputs()[0], 4), path, check=False)
        with self.assertRaisesRegex(ValueError, "is for another model: its inputs are"):
            wb.compare(model, path, X)
        path.write_bytes(path.read_bytes()[:500])
        with self.assertRaisesRegex(ValueError, r"LiteRT cannot run .*m\.tflite"):
            wb.compare(model, path, X)
        path.write_text("Some notes.")
        with self.assertRaisesRegex(ValueError, r"m\.tflite"):
            wb.compare(model, path, X)
        with self.assertRaisesRegex(ValueError, "is a folder, and no SavedModel"):
            wb.compare(model, self.directory, X)
        with self.assertRaisesRegex(OSError, r"missing\.onnx"):
            wb.compare(model, self.directory / "missing.onnx", X)


if __name__ == "__main__":
    tf.test.main()
