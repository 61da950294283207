"""Every model through clustering, training, saving and stripping."""

import os

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.conformance import models
from weightbook._model import walking
from weightbook.clustering import codebooks

K = 4


def reference(case, clustered):
    """A model that weightbook has never seen, with the clustered values found in NumPy."""
    plain, _ = case.build()
    books, latent = codebooks(clustered), helpers.by_key(clustered)
    for (key, source), target in zip(latent.items(), plain.weights, strict=True):
        target.assign(helpers.snapped(source, books[key]) if key in books else source)
    return plain


def gradients(model, x, variables):
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum(tf.sin(y)) for y in keras.tree.flatten(model(x, training=True)))
    return [tf.convert_to_tensor(g).numpy() for g in tape.gradient(loss, variables)]


@parameterized.named_parameters(*models.NAMED)
class ConformanceTest(tf.test.TestCase, parameterized.TestCase):
    def assertSameOutputs(self, a, b, x):
        self.assertAllClose(a(x), b(x), atol=1e-5, rtol=1e-5)

    def test_computes_with_the_nearest_centroids(self, case):
        source, x = case.build()
        clustered = wb.cluster_weights(source, K)
        self.assertCountEqual(codebooks(clustered), case.keys)
        plain = reference(case, clustered)
        self.assertSameOutputs(clustered, plain, x)
        self.assertAllClose(clustered.predict(x, verbose=0), plain(x), atol=1e-5)
        self.assertNotAllClose(clustered(x), source(x), atol=1e-3)

    def test_gradients_pass_straight_through(self, case):
        source, x = case.build()
        clustered = wb.cluster_weights(source, K, cluster_per_channel=True)
        plain, books = reference(case, clustered), codebooks(clustered)
        latent = {k: v for k, v in helpers.by_key(clustered).items() if v.trainable}
        expected = dict(zip(latent, gradients(plain, x, plain.trainable_weights), strict=True))
        actual = gradients(clustered, x, [*latent.values(), *helpers.named(clustered, "centroids")])
        for key, book in books.items():
            positions = np.arange(book.centroids.size).reshape(book.centroids.shape)
            members = wb.clustering.Codebook(positions, book.indices, book.axis).dense()
            sums = np.bincount(members.ravel(), expected[key].ravel(), positions.size)
            expected[f"{key} centroids"] = sums.reshape(positions.shape)
        for (key, wanted), got in zip(expected.items(), actual, strict=True):
            self.assertAllClose(got, wanted, atol=1e-4, rtol=1e-4, msg=key)

    def test_fits_and_strips_and_leaves_the_source_alone(self, case):
        source, x = case.build()
        weights, outputs, y = source.get_weights(), source(x), models.targets(source, x)
        clustered = models.compiled(wb.cluster_weights(source, K), x, jit_compile=False)
        before = codebooks(clustered)
        losses = clustered.fit(x, y, epochs=8, verbose=0).history["loss"]
        self.assertLess(losses[-1], losses[0])
        after = codebooks(clustered)
        for key in case.keys:
            self.assertNotAllClose(after[key].centroids, before[key].centroids)

        stripped = wb.strip_clustering(clustered)
        self.assertSameOutputs(stripped, clustered, x)
        self.assertSameOutputs(stripped, reference(case, clustered), x)
        self.assertEqual([v.path for v in stripped.weights], [v.path for v in source.weights])
        self.assertEqual(list(map(type, stripped.weights)), list(map(type, source.weights)))
        self.assertEqual(architecture(stripped), architecture(source))
        for key, book in after.items():
            values = helpers.by_key(stripped)[key].numpy()
            self.assertAllEqual(values, book.dense())
            self.assertLessEqual(np.unique(values).size, K)

        self.assertAllClose(source.get_weights(), weights, atol=0, rtol=0)
        self.assertAllClose(source(x), outputs, atol=0, rtol=0)

    def test_xla_trains_as_the_plain_graph_does(self, case):
        source, x = case.build()
        y, results = models.targets(source, x), []
        for jit_compile in (True, False):
            clustered = wb.cluster_weights(source, K)
            models.compiled(clustered, x, keras.optimizers.SGD(1e-2), jit_compile=jit_compile)
            self.assertEqual(clustered.jit_compile, jit_compile and source_supports_jit(source))
            clustered.fit(x, y, epochs=2, shuffle=False, verbose=0)
            results.append(clustered(x))
        self.assertAllClose(*results, atol=1e-4)

    def test_survives_each_way_of_saving_and_trains_on(self, case):
        source, x = case.build()
        y, directory = models.targets(source, x), self.get_temp_dir()

        def fresh():
            return models.compiled(wb.cluster_weights(source, K), x)

        clustered = fresh()
        clustered.train_on_batch(x, y)
        clustered.save(os.path.join(directory, "m.keras"))
        clustered.save_weights(os.path.join(directory, "m.weights.h5"))
        prefix = tf.train.Checkpoint(clustered).save(os.path.join(directory, "m"))

        restored = [keras.saving.load_model(os.path.join(directory, "m.keras")), fresh(), fresh()]
        for model in restored[1:]:
            model.optimizer.build(model.trainable_variables)
        restored[1].load_weights(os.path.join(directory, "m.weights.h5"))
        tf.train.Checkpoint(restored[2]).restore(prefix).assert_existing_objects_matched()
        for model in restored:
            self.assertEqual(list(codebooks(model)), list(codebooks(clustered)))
            self.assertSameOutputs(model, clustered, x)
        for model in (clustered, *restored):
            model.train_on_batch(x, y)
            self.assertSameOutputs(model, clustered, x)

    def test_exports_a_saved_model(self, case):
        source, x = case.build()
        clustered, path = wb.cluster_weights(source, K), self.get_temp_dir()
        signature = None if walking.is_graph(source) else [tf.TensorSpec(x.shape, x.dtype)]
        clustered.export(path, verbose=False, input_signature=signature)
        loaded = tf.saved_model.load(path)
        self.assertAllClose(loaded.serve(x), clustered(x), atol=1e-5)


def architecture(model):
    # A graph's config numbers the calls of a shared layer, in an order that may differ.
    return [
        (type(layer), layer.name, None if walking.is_graph(layer) else layer.get_config())
        for layer in walking.layers(model)
        if layer.weights
    ]


def source_supports_jit(model):
    return all(layer.supports_jit for layer in walking.layers(model))


_LOAD_WITHOUT_WEIGHTBOOK = """
import sys
sys.modules["weightbook"] = None
import keras, numpy as np
for path in sys.argv[1:]:
    data = dict(np.load(path + ".npz"))
    expected = data.pop("expected")
    outputs = keras.saving.load_model(path)(data.get("x", data))
    np.testing.assert_allclose(keras.tree.flatten(outputs)[0], expected, atol=1e-5)
    print(path)
"""


class StockTest(tf.test.TestCase):
    def test_stripped_models_load_without_weightbook(self):
        paths = []
        for case in (case for case in models.CASES if case.stock):
            source, x = case.build()
            clustered = wb.cluster_weights(source, K)
            paths.append(os.path.join(self.get_temp_dir(), f"{case.name}.keras"))
            wb.strip_clustering(clustered).save(paths[-1])
            inputs = x if isinstance(x, dict) else {"x": x}
            np.savez(paths[-1], expected=keras.tree.flatten(clustered(x))[0], **inputs)
        result = helpers.python("-c", _LOAD_WITHOUT_WEIGHTBOOK, *paths)
        self.assertEqual(result.stdout.split(), paths)

    def test_keras_applications(self):
        keras.utils.set_random_seed(0)
        source = keras.applications.MobileNetV3Small((32, 32, 3), 0.75, weights=None, classes=5)
        x = np.random.default_rng(0).uniform(0, 255, (4, 32, 32, 3)).astype("float32")
        clustered = wb.cluster_weights(source, K)
        kernels = [x.name for x in source.layers if type(x) is keras.layers.Conv2D]
        self.assertEqual(list(codebooks(clustered)), [f"{name}/kernel" for name in kernels])
        stripped = wb.strip_clustering(clustered)
        self.assertEqual([v.path for v in stripped.weights], [v.path for v in source.weights])
        # In training, since untrained BatchNorm statistics flatten every output.
        outputs = clustered(x, training=True)
        self.assertAllClose(outputs, stripped(x, training=True), atol=1e-5)
        self.assertNotAllClose(outputs, source(x, training=True), atol=1e-3)


if __name__ == "__main__":
    tf.test.main()
