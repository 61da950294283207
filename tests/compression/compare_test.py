"""`compare` and `distill`."""

import keras
import numpy as np
import tensorflow as tf

import weightbook as wb
from tests import helpers
from tests.compression import subjects
from tests.conformance import models

X = subjects.correlated(300)


@helpers.quick
class CompareTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.model = subjects.mlp("softmax")
        self.clustered = wb.cluster_weights(self.model, 4)
        self.outputs = [np.asarray(model(X), "f8") for model in (self.model, self.clustered)]
        self.labels = self.outputs[0].argmax(1)
        self.labels[::3] = 0
        self.accuracies = [np.mean(y.argmax(1) == self.labels) for y in self.outputs]

    def test_against_numpy(self):
        found, (p, q) = wb.compare(self.model, self.clustered, X, self.labels), self.outputs
        wb.export.save_packed(self.clustered, path := helpers.temp_dir(self) / "m.safetensors")
        self.assertEqual(found.compressed_bytes, path.stat().st_size)
        self.assertEqual(found.original_bytes, 4 * self.model.count_params())
        self.assertAllClose(found.error, np.linalg.norm(p - q) / np.linalg.norm(p), 1e-4)
        self.assertAllClose(found.max_difference, np.abs(p - q).max(), 1e-4)
        self.assertAllClose(found.divergence, (p * np.log(p / q)).sum(1).mean(), 1e-3)
        self.assertAllClose(found.agreement, np.mean(p.argmax(1) == q.argmax(1)))
        self.assertAllClose(found.metrics, {"accuracy": self.accuracies})
        self.assertRegex(str(found), rf"output error +{found.error:.2%}(.*\n)+accuracy .* -> ")

    def test_compiled_metrics_and_a_labelled_dataset(self):
        self.model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        data = tf.data.Dataset.from_tensor_slices((X, self.labels)).batch(128)
        losses = [-np.log(y[np.arange(300), self.labels]).mean() for y in self.outputs]
        expected = {"accuracy": self.accuracies, "loss": losses}
        self.assertAllClose(wb.compare(self.model, self.clustered, data).metrics, expected, 1e-5)
        chosen = keras.metrics.SparseTopKCategoricalAccuracy(1, name="top")
        found = wb.compare(self.model, self.clustered, data, metrics=[chosen])
        self.assertAllClose(found.metrics, {"top": self.accuracies})

    def test_the_worst_of_several_outputs(self):
        model, x = models.BY_NAME["two_heads"].build()
        clustered, labels = wb.cluster_weights(model, 4), models.targets(model, x)
        found, before, after = wb.compare(model, clustered, x, labels), model(x), clustered(x)
        errors = [np.linalg.norm(before[k] - after[k]) / np.linalg.norm(before[k]) for k in "ab"]
        self.assertAllClose(found.error, max(errors), 1e-4)
        self.assertIsNone(found.divergence)
        expected = [np.square(y["b"] - labels["b"]).mean() for y in (before, after)]
        self.assertAllClose(found.metrics["b_mean_squared_error"], expected, 1e-4)

    def test_errors(self):
        other = helpers.sequential((48,), keras.layers.Dense(3))
        for arguments, options, message in [
            ((other, X), {}, "another model"),
            ((self.clustered, X, self.labels[:5]), {}, "300 inputs, and 5 labels"),
            ((self.clustered, X), {"metrics": ["accuracy"]}, "metrics need labels"),
            ((self.clustered, tf.data.Dataset.from_tensors(X).repeat()), {}, "never ends"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                wb.compare(self.model, *arguments, **options)


class DistillTest(helpers.TestCase):
    def test_it_brings_the_outputs_closer(self):
        model, unseen = subjects.mlp(), subjects.correlated(300, seed=1)
        clustered = wb.cluster_weights(model, 4)
        before = subjects.error(model, clustered, unseen)
        history = wb.distill(model, clustered, X, epochs=10, learning_rate=1e-3, verbose=0)
        self.assertLen(history.history["loss"], 10)
        self.assertLess(subjects.error(model, clustered, unseen), 0.7 * before)
        self.assertSameBits(model, subjects.mlp())

    def test_a_worse_result_is_undone(self):
        model = subjects.mlp()
        clustered = wb.cluster_weights(model, 16)
        before, batches = clustered(X), ((x,) for x in np.split(X, 3))
        with self.assertWarnsRegex(UserWarning, "put back"):
            wb.distill(model, clustered, batches, epochs=2, learning_rate=1.0, verbose=0)
        self.assertAllEqual(clustered(X), before)

    def test_errors(self):
        model = subjects.mlp()
        with self.assertRaisesRegex(ValueError, "float model first"):
            wb.distill(wb.cluster_weights(model, 4), model, X)
        with self.assertRaisesRegex(ValueError, "share weights"):
            wb.distill(model, wb.cluster_weights(model, 4, in_place=True), X)


if __name__ == "__main__":
    tf.test.main()
