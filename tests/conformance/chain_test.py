"""Every model through pruning, clustering and quantization together."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.conformance import export_test, models
from tests.export import runtimes
from weightbook import _wrappers

K = 4


def chained(source):
    schedule = wb.pruning.PolynomialDecay(0.25, 0.5, 0, 2, frequency=1)
    clustered = wb.cluster_weights(wb.pruning.prune_low_magnitude(source, schedule), K)
    return wb.quantization.quantize_model(clustered)


def with_ranges(case):
    """A model that is pruned and has seen its batch, without the wait for a training step."""
    source, x = case.build()
    aware = chained(source)
    for _ in range(2):
        aware(x, training=True)
    return aware, x


@parameterized.named_parameters(*models.NAMED)
class ChainTest(helpers.TestCase):
    def assertKept(self, model, case):
        values = helpers.by_key(_wrappers.strip(model))
        for key in case.keys:
            self.assertLessEqual(len(np.unique(found := values[key].numpy())), K, key)
            self.assertGreaterEqual(np.sum(found == 0), found.size // 2, key)

    def test_trains_and_survives_each_way_of_saving(self, case):
        source, x = case.build()
        y, folder = models.targets(source, x), helpers.temp_dir(self)
        aware = models.compiled(chained(source), x, jit_compile=False)
        losses = aware.fit(x, y, epochs=10, verbose=0).history["loss"]
        self.assertLess(losses[-1], losses[1])
        self.assertKept(aware, case)

        aware.save(folder / "m.keras")
        aware.save_weights(folder / "m.weights.h5")
        prefix = tf.train.Checkpoint(aware).save(folder / "m")
        wb.export.save_checkpoint(aware, folder / "exported")
        wb.export.save_packed(aware, folder / "packed")
        restored = [chained(source) for _ in range(3)]
        restored[0].load_weights(folder / "m.weights.h5")
        # Keras lets a checkpoint reach the layers in a list only through the optimizer.
        models.compiled(restored[1], x).optimizer.build(restored[1].trainable_variables)
        tf.train.Checkpoint(restored[1]).restore(prefix).expect_partial()
        wb.export.restore_checkpoint(restored[2], folder / "exported")
        restored.append(keras.saving.load_model(folder / "m.keras", compile=False))
        restored.append(wb.export.load_packed(folder / "packed", clustered=True))
        for model in restored:
            self.assertAllClose(model(x), aware(x), atol=1e-5)
        self.assertKept(wb.export.load_packed(folder / "packed"), case)

        signature = export_test.signature_for(case, x)
        wb.export.save_saved_model(aware, folder / "saved", input_signature=signature)
        runtimes.assert_saved_model_compressed(self, folder / "saved")
        served = tf.saved_model.load(str(folder / "saved")).serve(x)
        self.assertAllClose(served, aware(x), atol=1e-5)

    def test_trains_in_mixed_precision(self, case):
        self.addCleanup(keras.config.set_dtype_policy, "float32")
        keras.config.set_dtype_policy("mixed_float16")
        source, x = case.build()
        aware = chained(source)
        losses = helpers.train(aware, x, 8, keras.optimizers.Adam(0.01))
        self.assertLess(losses[-1], losses[1])
        self.assertEqual(
            keras.tree.flatten(aware(x))[0].dtype, keras.tree.flatten(source(x))[0].dtype
        )
        self.assertKept(aware, case)

    def test_runs_in_both_runtimes_without_calibration(self, case):
        (aware, x), folder = with_ranges(case), helpers.temp_dir(self)
        options = {"input_signature": export_test.signature_for(case, x), "check": False}
        wb.export.save_litert(aware, folder / "m.tflite", encoding="int8", **options)
        wb.export.save_onnx(aware, folder / "m.onnx", **options)
        for name in "m.onnx", "m.tflite":
            runtimes.assert_compressed(self, folder / name, case.keys)
        in_onnx = list(runtimes.run_onnx(folder / "m.onnx", x).values())
        for outputs in runtimes.run_litert(folder / "m.tflite", x), in_onnx:
            for actual, expected in zip(outputs, keras.tree.flatten(aware(x)), strict=True):
                self.assertLess(runtimes.error(actual, expected), 0.02)


if __name__ == "__main__":
    tf.test.main()
