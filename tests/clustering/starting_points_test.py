"""Models that are not built yet, are partly clustered, or have layers that Keras quantized."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.conformance import models
from tests.helpers import normal, sequential, train
from weightbook.clustering import ClusterWeights, codebooks

X = normal(8, 6)


def sizes(model):
    return {key: book.centroids.shape[-1] for key, book in codebooks(model).items()}


class Base(helpers.TestCase):
    def assertTrainsAndSaves(self, clustered, expected_sizes):
        before = codebooks(clustered)
        train(clustered, X)
        self.assertEqual(sizes(clustered), expected_sizes)
        for key, book in codebooks(clustered).items():
            self.assertNotAllClose(book.centroids, before[key].centroids)
        wb.export.save_packed(clustered, path := helpers.temp_dir(self) / "model.safetensors")
        for other in self.reloaded(clustered), wb.export.load_packed(path, clustered=True):
            self.assertEqual(sizes(other), expected_sizes)
            self.assertAllClose(other(X), clustered(X))
        self.assertAllClose(wb.strip_clustering(clustered)(X), clustered(X))


class UnbuiltTest(Base):
    @parameterized.parameters("fit", "call", "build", "input_shape", "config", "inside")
    def test_a_sequential_model(self, way):
        source = keras.Sequential([layers.Dense(9, name="a"), layers.Dense(4, name="b")], name="s")
        clustered = wb.cluster_weights(
            source, 4, input_shape=(6,) if way == "input_shape" else None
        )
        self.assertEqual(clustered.built, way == "input_shape")
        if way == "fit":
            clustered.compile("adam", "mse")
            clustered.fit(X, normal(8, 4), verbose=0)
        elif way == "build":
            clustered.build((None, 6))
        elif way == "config":
            clustered = keras.models.model_from_json(clustered.to_json())
        elif way == "inside":
            clustered = sequential((6,), clustered)
        if way in ("call", "config"):
            clustered(X)
        prefix = "s/" * (way == "inside")
        self.assertTrainsAndSaves(clustered, {f"{prefix}a/kernel": 4, f"{prefix}b/kernel": 4})
        self.assertFalse(source.built)

    @helpers.quick
    @parameterized.parameters("call", "build")
    def test_a_subclassed_model(self, way):
        clustered = wb.cluster_weights(models.Subclassed(), 4)
        if way == "build":  # It has no `build`, so only a call can make its weights.
            clustered.build((None, 6))
        outputs = clustered(X)
        self.assertEqual(tuple(sizes(clustered)), models.BY_NAME["subclassed"].keys)
        self.assertAllClose(wb.strip_clustering(clustered)(X), outputs)

    @helpers.quick
    def test_a_layer_that_only_a_call_can_build(self):
        class Pair(layers.Layer):
            def build(self, shape):
                self.dense = layers.Dense(4, name="inner")

            def call(self, x, y):
                return self.dense(x) + y

        with self.assertRaisesRegex(ValueError, "leaves inner of pair.* unbuilt.* on a batch"):
            wb.cluster_weights(Pair(), 4).build((None, 6))

    @helpers.quick
    def test_a_trained_base_under_a_new_head_is_copied(self):
        base = models.mlp()
        expected = base(X)
        clustered = wb.cluster_weights(keras.Sequential([base, layers.Dense(2, name="head")]), 2)
        clustered(X)
        self.assertEqual(list(sizes(clustered))[1:], ["mlp/out/kernel", "head/kernel"])
        self.assertAllEqual(base(X), expected)

    @helpers.quick
    @parameterized.parameters(wb.cluster_weights, ClusterWeights)
    def test_a_first_layer_with_an_input_shape(self, cluster):
        model = keras.Sequential([cluster(layers.Dense(9, name="a"), 4, input_shape=(6,))])
        self.assertEqual((model.input_shape, sizes(model)), ((None, 6), {"a/kernel": 4}))
        with self.assertRaisesRegex(ValueError, r"input_shape must be .* such as \(8,\); got 6"):
            cluster(layers.Dense(9), 4, input_shape=6)


class PartlyClusteredTest(Base):
    @parameterized.product(kind=["layer", "model"], in_place=[False, True])
    def test_the_rest_is_clustered_and_the_part_stays_as_it_is(self, kind, in_place):
        options = {"preserve_sparsity": True, "cluster_per_channel": True}
        source = models.mlp()
        source.weights[0].assign(np.maximum(source.weights[0], 0))
        if kind == "layer":
            hidden, out = source.layers
            partly = sequential((6,), wb.cluster_weights(hidden, 3, **options), out)
        else:
            partly = wb.cluster_weights(source, 3, overrides={"out": None}, **options)
        train(partly, X)
        before = codebooks(partly)["hidden/kernel"].dense()
        clustered = wb.cluster_weights(partly, 5, in_place=in_place)
        self.assertAllEqual(codebooks(clustered)["hidden/kernel"].dense(), before)
        self.assertTrainsAndSaves(clustered, {"hidden/kernel": 3, "out/kernel": 5})
        self.assertAllEqual(codebooks(clustered)["hidden/kernel"].dense() == 0, before == 0)
        self.assertEqual(list(wb.clustering.report(clustered).skipped.values()), ["bias"] * 2)
        if not in_place:
            self.assertAllEqual(codebooks(partly)["hidden/kernel"].dense(), before)

    @helpers.quick
    def test_neither_is_built(self):
        first = wb.cluster_weights(layers.Dense(9, name="a"), 3)
        clustered = wb.cluster_weights(keras.Sequential([first, layers.Dense(4, name="b")]), 5)
        clustered(X)
        self.assertEqual(sizes(clustered), {"a/kernel": 3, "b/kernel": 5})

    @helpers.quick
    def test_a_clustered_layer_is_not_wrapped_again(self):
        (layer,) = sequential((6,), wb.cluster_weights(layers.Dense(9, name="a"), 3)).layers
        with self.assertWarnsRegex(UserWarning, "a is already clustered, and keeps the settings"):
            again = wb.cluster_weights(layer, 5)
        self.assertIs(type(again.layer), layers.Dense)
        self.assertAllEqual(again(X), layer(X))

    @helpers.quick
    def test_an_override_cannot_change_the_part(self):
        partly = wb.cluster_weights(models.mlp(), 3, overrides={"out": None})
        with self.assertRaisesRegex(ValueError, "hidden/kernel cannot .* it is already clustered"):
            wb.cluster_weights(partly, 5, overrides={"hidden/kernel": {"number_of_clusters": 8}})


class QuantizedTest(Base):
    def source(self, mode="int8", dtype=None):
        stack = [layers.Dense(8, name=name, dtype=dtype) for name in ("a", "fixed", "b")]
        source = sequential((6,), *stack)
        stack[1].quantize(mode)
        return source

    @parameterized.parameters("int8", "int4", "float8")
    def test_the_other_layers_are_clustered(self, mode):
        clustered = wb.cluster_weights(self.source(mode), 4)
        skipped = wb.clustering.report(clustered).skipped
        self.assertEqual(skipped["fixed/kernel"], f"quantized by Keras ({mode})")
        self.assertTrainsAndSaves(clustered, {"a/kernel": 4, "b/kernel": 4})

    def test_compress_and_the_exporters(self):
        small, folder = (
            wb.compress(self.source(), bits=4, calibration_data=X),
            helpers.temp_dir(self),
        )
        self.assertEqual(list(sizes(small)), ["a/kernel", "b/kernel"])
        wb.export.save_saved_model(small, folder / "saved")
        self.assertAllClose(tf.saved_model.load(str(folder / "saved")).serve(X), small(X))

    @helpers.quick
    def test_a_quantized_layer_in_a_list(self):
        source = self.source()
        clustered = sequential((6,), *wb.cluster_weights(source.layers, 256))
        self.assertAllClose(clustered(X), source(X))

    @helpers.quick
    def test_quantizing_a_clustered_layer_is_refused(self):
        clustered = wb.cluster_weights(models.mlp(), 4)
        for target in clustered, clustered.get_layer("hidden"), sequential((6,), clustered):
            with self.assertRaisesRegex(ValueError, "clustered, which .* would undo. Call strip_"):
                target.quantize("int8")
        self.assertEqual(sizes(clustered), {"hidden/kernel": 4, "out/kernel": 4})
        wb.strip_clustering(clustered).quantize("int8")


if __name__ == "__main__":
    tf.test.main()
