"""Small weights are clustered together, with the results that each would have alone."""

import collections
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.helpers import normal, sequential
from weightbook._transforms import bundling
from weightbook.clustering import codebooks


def stack(inputs, *widths):
    return sequential((inputs,), *(layers.Dense(width, "tanh") for width in widths))


def on_grids(granularity):
    overrides = {"*": {"bits": 4, "granularity": granularity}}
    return lambda model: wb.compress(model, bits=4, runtime="litert", overrides=overrides)


def in_groups(model):
    return wb.compress(model, bits=2, overrides={"*": {"bits": 2, "granularity": "group"}})


def with_options(k=4, **options):
    return lambda model: wb.cluster_weights(model, k, **options)


def gradients_of(model, x):
    with tf.GradientTape() as tape:
        outputs = model(x, training=True)
        loss = tf.reduce_sum(tf.sin(keras.tree.flatten(outputs)[0]))
    return outputs, tape.gradient(loss, model.trainable_weights)


def op_counts(model, x):
    graph = tf.function(lambda: gradients_of(model, x)).get_concrete_function().graph
    return collections.Counter(op.type for op in graph.get_operations())


_SPARSE_MEANS = {"preserve_sparsity": True, "cluster_gradient_aggregation": "avg"}


class BundlesTest(helpers.TestCase):
    @parameterized.named_parameters(
        ("sums", with_options(), (7, 5, 33, 3)),
        ("means", with_options(cluster_gradient_aggregation="avg"), (7, 5, 33, 3)),
        ("sparse", with_options(256, **_SPARSE_MEANS), (40, 21, 40)),
        ("channels", with_options(cluster_per_channel=True, **_SPARSE_MEANS), (9, 9, 9, 4)),
        ("groups", in_groups, (32, 32, 32, 9)),
        ("grid", on_grids("channel"), (32, 32, 32, 9)),
        ("blocks", on_grids("block"), (64, 64, 9)),
    )
    def test_together_equals_alone(self, cluster, widths):
        source, x = stack(*widths), normal(8, widths[0])
        source.set_weights([w * (normal(*w.shape) > -0.5) for w in source.get_weights()])
        clustered = cluster(source)
        for variable in helpers.by_key(clustered).values():  # So that the indices change.
            variable.assign_add(0.05 * normal(*variable.shape, seed=1))
        calls = op_counts(clustered, x)["PartitionedCall"]
        outputs, gradients = gradients_of(clustered, x)
        stored = [v.numpy().view("uint8") for v in helpers.named(clustered, "indices")]
        for found, book in zip(stored, codebooks(clustered).values(), strict=False):
            self.assertAllEqual(found[: book.indices.size], book.indices.ravel())
        with mock.patch.object(bundling, "_MAX_WEIGHT_SIZE", 0):
            self.assertGreater(op_counts(clustered, x)["PartitionedCall"], calls)
            expected_outputs, expected_gradients = gradients_of(clustered, x)
        self.assertAllEqual(outputs, expected_outputs)
        self.assertAllClose(gradients, expected_gradients, atol=1e-5)

    @helpers.quick
    def test_the_kernels_are_called_as_often_for_many_shapes_as_for_few(self):
        for count in 2, 12:
            ops = op_counts(wb.cluster_weights(stack(*range(5, 6 + count)), 4), normal(2, 5))
            # The search, the gather and the gradient; and the two tensors that they are given.
            self.assertEqual((ops["PartitionedCall"], ops["ConcatV2"]), (3, 2))

    def test_a_compiled_bundle_against_numpy(self):
        class Weighted(layers.Layer):
            def build(self, shape):
                self.kernels = [self.add_weight(s, name="kernel") for s in ((99, 101), (50, 300))]

            def call(self, x):
                return sum(tf.reduce_sum(x * k * normal(*k.shape)) for k in self.kernels)

        clustered = wb.cluster_weights(Weighted(), 16)
        clustered.build(())
        with tf.GradientTape() as tape:
            total = clustered(tf.ones([]))
        gradients = tape.gradient(total, helpers.named(clustered, "centroids"))
        latents, expected = helpers.by_key(clustered).values(), 0
        for found, latent, book in zip(
            gradients, latents, codebooks(clustered).values(), strict=True
        ):
            factors = normal(*latent.shape)
            expected += (helpers.snapped(latent, book) * factors).sum()
            self.assertAllClose(
                found, np.bincount(book.indices.ravel(), factors.ravel()), atol=1e-3
            )
        self.assertAllClose(total, expected, atol=1e-3)

    def test_xla_stores_the_same_indices(self):
        clustered = wb.cluster_weights(stack(40, 21, 40), 256)
        books, variables = codebooks(clustered).values(), helpers.named(clustered, "indices")
        for variable in variables:
            variable.assign(np.zeros(variable.shape, "int64"))
        tf.function(clustered, jit_compile=True)(normal(2, 40), training=True)
        for variable, book in zip(variables, books, strict=True):
            self.assertAllEqual(variable.numpy().view("uint8"), book.indices.ravel())

    def test_gradients_whose_shapes_the_graph_does_not_know(self):
        @tf.custom_gradient
        def forgetting_shape(x):
            return x, lambda gradient: tf.compat.v1.placeholder_with_default(gradient, [None] * 2)

        class Forgetful(layers.Dense):
            def call(self, x):
                return x @ forgetting_shape(self.kernel.value) + self.bias

        source, x = sequential((6,), Forgetful(6), Forgetful(5)), tf.constant(normal(2, 6))
        clustered = wb.cluster_weights(source, 3, cluster_per_channel=True)
        traced = tf.function(lambda: gradients_of(clustered, x)[1])
        self.assertAllClose(traced(), gradients_of(clustered, x)[1], atol=1e-5)

    def test_a_full_bundle_is_followed_by_another(self):
        clustered, x = wb.cluster_weights(stack(*[4] * 6), 4), normal(2, 4)
        expected = gradients_of(clustered, x)
        with mock.patch.object(bundling, "_MAX_BUNDLE_SIZE", 2 * 16):
            self.assertEqual(op_counts(clustered, x)["PartitionedCall"], 3 * 3)
            self.assertAllClose(gradients_of(clustered, x), expected, atol=1e-5)

    @helpers.quick
    @parameterized.named_parameters(("eager", lambda f: f), ("function", tf.function))
    def test_a_weight_that_the_loss_ignores_gets_no_gradient(self, run):
        x = keras.Input((6,))
        heads = [layers.Dense(3, name=name)(x) for name in ("used", "unused")]
        clustered = wb.cluster_weights(keras.Model(x, heads), 4)
        _, gradients = run(lambda: gradients_of(clustered, normal(2, 6)))()
        for variable, gradient in zip(clustered.trainable_weights, gradients, strict=True):
            self.assertEqual(gradient is None, "unused" in variable.path, variable.path)

    def test_nothing_is_computed_backwards_for_frozen_layers(self):
        source = stack(*[4] * 6)
        for layer in source.layers[:-2]:
            layer.trainable = False
        counts = [op_counts(m, normal(2, 4)) for m in (source, wb.cluster_weights(source, 4))]
        self.assertEqual(*(ops["MatMul"] for ops in counts))

    def test_a_saved_model_trains_the_centroids(self):
        clustered, x = wb.cluster_weights(stack(4, 5, 3), 4), normal(2, 4)
        root, path = tf.Module(), self.get_temp_dir()
        root.held = [variable.value for variable in clustered.weights]
        root.run = tf.function(clustered, input_signature=[tf.TensorSpec([2, 4])])
        tf.saved_model.save(root, path)
        loaded = tf.saved_model.load(path)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(loaded.run(x)))
        found = tape.gradient(loss, [variable for variable in loaded.held if variable.trainable])
        self.assertAllClose(found, gradients_of(clustered, x)[1], atol=1e-5)


if __name__ == "__main__":
    tf.test.main()
