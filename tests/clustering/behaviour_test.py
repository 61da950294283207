"""A clustered model behaves as its source does."""

import functools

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


class CallTest(helpers.TestCase):
    @parameterized.named_parameters(("model", False), ("each_layer", True))
    def test_training_reaches_dropout_and_batch_norm(self, each_layer):
        stack = layers.Dense(8), layers.BatchNormalization(name="norm"), layers.Dropout(0.5)
        source, x = sequential((6,), *stack), normal(32, 6) + 1
        if each_layer:
            clustered = sequential((6,), *wb.cluster_weights(source.layers, 4))
        else:
            clustered = wb.cluster_weights(source, 4)
        plain = wb.strip_clustering(clustered)
        self.assertTrue(np.all(clustered(x).numpy() != 0))
        first, second = clustered(x, training=True), clustered(x, training=True)
        self.assertNotAllEqual(first == 0, second == 0)
        self.assertAllClose([first, second], [plain(x, training=True) for _ in range(2)])
        mean = helpers.by_key(clustered)["norm/moving_mean"].numpy()
        self.assertAllClose(mean, plain.get_layer("norm").moving_mean)
        self.assertNotAllClose(mean, np.zeros(8))

    @parameterized.named_parameters(("model", False), ("each_layer", True))
    def test_masks_reach_the_inner_layers(self, each_layer):
        stack = [layers.Embedding(20, 6, mask_zero=True), layers.Dense(6), layers.LSTM(4)]
        if each_layer:
            clustered = sequential((None,), *wb.cluster_weights(stack, 4), dtype="int32")
        else:
            clustered = wb.cluster_weights(sequential((None,), *stack, dtype="int32"), 4)
        padded, short = np.array([[3, 4, 0, 0]]), np.array([[3, 4]])
        self.assertAllClose(clustered(padded), clustered(short))
        self.assertAllClose(self.reloaded(clustered)(padded), clustered(short))

    def test_a_wrapped_layer_takes_the_arguments_of_its_layer(self):
        ids = keras.Input((5,), dtype="int32")
        x = layers.Embedding(20, 8, mask_zero=True)(ids)
        attention = wb.cluster_weights(layers.MultiHeadAttention(2, 4), 4)
        model = keras.Model(ids, attention(x, value=x, return_attention_scores=True))
        batch = models.tokens(np.random.default_rng(0))
        self.assertAllEqual(model(batch)[1][0, :, :3, 3:], np.zeros((2, 3, 2)))
        self.assertAllClose(wb.strip_clustering(model)(batch), model(batch))
        self.assertAllClose(self.reloaded(model)(batch), model(batch))

    def test_input_output_and_loss_names(self):
        x = keras.Input((6,), name="features")
        source = keras.Model(x, [layers.Dense(3, name="out")(x), layers.Dense(2, name="aux")(x)])
        clustered = wb.cluster_weights(source, 4)
        clustered.compile("sgd", {"out": "mse", "aux": "mae"}, metrics={"out": ["mae"]})
        y = {"out": normal(8, 3), "aux": normal(8, 2)}
        history = clustered.fit({"features": normal(8, 6)}, y, verbose=0).history
        self.assertCountEqual(history, ["loss", "out_loss", "aux_loss", "out_mae"])
        self.assertEqual(clustered.name, source.name)
        self.assertEqual(clustered.input.name, "features")
        self.assertEqual(clustered.output_shape, source.output_shape)

    def test_a_layer_taken_from_the_model_is_clustered(self):
        source, x = models.BY_NAME["mlp"].build()
        clustered = wb.cluster_weights(source, 4)
        expected = wb.strip_clustering(clustered).get_layer("hidden")(x)
        self.assertAllClose(clustered.get_layer("hidden")(x), expected)

    def test_a_clustered_model_inside_a_new_one(self):
        source, x = models.BY_NAME["mlp"].build()
        clustered = wb.cluster_weights(source, 4)
        outer = keras.Model(clustered.input, layers.Dense(2, name="head")(clustered.output))
        self.assertLen(helpers.named(outer, "centroids"), 2)
        train(outer, x)
        self.assertEqual(list(codebooks(outer)), ["mlp/hidden/kernel", "mlp/out/kernel"])
        self.assertAllClose(self.reloaded(outer)(x), outer(x))
        self.assertAllClose(wb.strip_clustering(outer)(x), outer(x))

    @parameterized.parameters(
        (functools.partial(wb.cluster_weights, number_of_clusters=4), wb.clustering.cluster_scope),
        (wb.pruning.prune_low_magnitude, wb.pruning.prune_scope),
    )
    def test_a_new_model_of_its_layers_saves_what_it_computes_with(self, wrap, scope):
        def features_of(model):
            inputs = keras.Input((6,))
            return keras.Model(inputs, model.get_layer("hidden")(inputs))

        wrapped, x, folder = wrap(models.mlp()), normal(8, 6), helpers.temp_dir(self)
        train(wrapped, x)
        features, latent = features_of(wrapped), wrapped.get_weights()
        for name in "model.keras", "model.h5":
            with scope():
                wrapped.save(folder / name)
                whole = keras.saving.load_model(folder / name, compile=False)
            for ours, theirs in zip(latent, whole.get_weights(), strict=True):
                self.assertAllEqual(ours, theirs)
            features.save(folder / name)
            self.assertAllClose(keras.saving.load_model(folder / name)(x), features(x))
        features.save_weights(folder / "model.weights.h5")
        (plain := features_of(models.mlp())).load_weights(folder / "model.weights.h5")
        self.assertAllClose(plain(x), features(x))
        path, other = tf.train.Checkpoint(model=features).save(folder / "c"), wrap(models.mlp())
        tf.train.Checkpoint(model=(restored := features_of(other))).restore(path).assert_consumed()
        self.assertAllClose(restored(x), features(x))

    def test_layers_can_be_added_and_only_unclustered_ones_removed(self):
        clustered, x = wb.cluster_weights(models.mlp(), 4), normal(2, 6)
        self.assertEqual(clustered.output.shape, (None, 3))
        clustered.add(layers.Dense(2))
        self.assertEqual(clustered.output.shape, (None, 2))
        self.assertAllClose(self.reloaded(clustered)(x), clustered(x))
        clustered.pop()
        with self.assertRaisesRegex(ValueError, "out is clustered, and cannot be removed"):
            clustered.pop()
        self.assertEqual(self.reloaded(clustered)(x).shape, (2, 3))

    @parameterized.parameters("mixed_float16", "mixed_bfloat16", "float16", "float64")
    def test_precision(self, policy):
        self.addCleanup(keras.config.set_dtype_policy, "float32")
        keras.config.set_dtype_policy(policy)
        stack = layers.Embedding(20, 6), layers.Dense(8), layers.Flatten(), layers.Dense(3)
        source = sequential((5,), *stack, dtype="int32")
        keras.config.set_dtype_policy("float32")
        x = models.tokens(np.random.default_rng(0))
        clustered = wb.cluster_weights(source, 4)
        losses = train(clustered, x, 20, keras.optimizers.SGD(0.1))
        self.assertLess(losses[-1], losses[0])
        scaled = isinstance(clustered.optimizer, keras.optimizers.LossScaleOptimizer)
        self.assertEqual(scaled, policy == "mixed_float16")
        self.assertEqual(clustered(x).dtype, source.compute_dtype)
        self.assertAllEqual(clustered(x), wb.strip_clustering(clustered)(x))
        for codebook in codebooks(clustered).values():
            self.assertEqual(codebook.centroids.dtype, source.variable_dtype)

    def test_a_custom_loop(self):
        source, x = models.BY_NAME["mlp"].build()
        y, fitted = models.targets(source, x), wb.cluster_weights(source, 4)
        train(fitted, x, 4, keras.optimizers.SGD(0.1))
        clustered, optimizer = wb.cluster_weights(source, 4), keras.optimizers.SGD(0.1)

        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(clustered(x, training=True) - y))
            variables = clustered.trainable_variables
            optimizer.apply(tape.gradient(loss, variables), variables)

        for run in step, step, tf.function(step), tf.function(step, jit_compile=True):
            run()
        self.assertAllClose(clustered(x), fitted(x), atol=1e-5)

    @parameterized.parameters("mlp", "convolutional", "each_layer")
    def test_the_h5_files_that_tfmot_scripts_write(self, name):
        source, x = models.BY_NAME.get(name, models.BY_NAME["mlp"]).build()
        clustered, path = wb.cluster_weights(source, 4), helpers.temp_dir(self) / "model.h5"
        if name == "each_layer":
            clustered = sequential((6,), *wb.cluster_weights(source.layers, 4))
        train(clustered, x)
        clustered.save(path)
        with wb.clustering.cluster_scope():
            self.assertAllClose(keras.saving.load_model(path, compile=False)(x), clustered(x))

    def test_rematerialized_layers(self):
        def gradients(mode):
            keras.utils.set_random_seed(0)
            with keras.RematScope(mode):
                stack = models.Bilinear(), models.Bilinear()
            clustered = wb.cluster_weights(sequential((6,), *stack), 4)
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(clustered(tf.constant(normal(8, 6)), training=True)))
            return tape.gradient(loss, clustered.trainable_weights)

        # Not a whole step: with any rematerialized model, TensorFlow's graph optimizer
        # sometimes lets a weight be updated before the backward pass has read it.
        self.assertAllClose(gradients("full"), gradients(None), atol=1e-5)

    def test_a_weight_that_is_written_in_a_call(self):
        class Decaying(layers.Dense):
            def call(self, x):
                self.kernel.assign(self.kernel * 0.9)
                return super().call(x)

        clustered = wb.cluster_weights(sequential((6,), Decaying(4, name="decay")), 4)
        with self.assertRaisesRegex(ValueError, "overrides={'decay/kernel': None}"):
            clustered(normal(2, 6))


@helpers.quick
class UnbuiltLayerTest(helpers.TestCase):
    def test_a_layer_is_clustered_when_fit_builds_it(self):
        model = keras.Sequential([wb.cluster_weights(layers.Dense(8, name="a"), 4)])
        model.compile("adam", "mse")
        model.fit(normal(8, 6), normal(8, 8), verbose=0)
        self.assertLen(np.unique(wb.strip_clustering(model).weights[0]), 4)

    def test_a_subclass_that_wraps_its_own_layers(self):
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.dense = ClusterWeights(layers.Dense(8), 4)

            def call(self, x):
                return self.dense(x)

        model, x = Net(), normal(8, 6)
        model.compile("adam", "mse")
        model.fit(x, normal(8, 8), verbose=0)
        stripped = wb.strip_clustering(model)
        self.assertIs(type(stripped.dense), layers.Dense)
        self.assertLen(np.unique(stripped.dense.kernel), 4)
        self.assertAllClose(stripped(x), model(x))

    def test_inside_time_distributed(self):
        inner = wb.cluster_weights(layers.Dense(8), 4)
        model, x = sequential((3, 6), layers.TimeDistributed(inner)), normal(2, 3, 6)
        (codebook,) = codebooks(model).values()
        self.assertAllClose(model(x), x @ codebook.dense(), atol=1e-5)

    def test_an_unbuilt_wrapper_keeps_its_options_in_its_config(self):
        overrides = {layers.Dense: {"number_of_clusters": 5}, "bias": {}}
        wrapper = ClusterWeights(layers.Dense(8), 3, overrides=overrides)
        copy = ClusterWeights.from_config(wrapper.get_config())
        copy.build((None, 6))
        sizes = {key: book.centroids.size for key, book in codebooks(copy).items()}
        self.assertEqual(sizes, {"kernel": 5, "bias": 3})

    def test_some_layers_through_clone_model(self):
        source, x = models.BY_NAME["mlp"].build()
        model = keras.models.clone_model(
            source, clone_function=lambda x: wb.cluster_weights(x, 4) if x.name == "out" else x
        )
        expected = wb.cluster_weights(source, 4, overrides={"hidden": None})
        self.assertAllClose(model(x), expected(x))
        with wb.clustering.cluster_scope():
            self.assertAllClose(self.reloaded(model)(x), expected(x))


@helpers.quick
class FrozenTest(helpers.TestCase):
    def test_a_frozen_layer_is_clustered_and_stays_as_it_is(self):
        source, x = models.BY_NAME["mlp"].build()
        source.get_layer("hidden").trainable = False
        clustered = self.reloaded(wb.cluster_weights(source, 4))
        before = codebooks(clustered)
        train(clustered, x)
        after = codebooks(clustered)
        self.assertAllEqual(after["hidden/kernel"].dense(), before["hidden/kernel"].dense())
        self.assertNotAllClose(after["out/kernel"].centroids, before["out/kernel"].centroids)
        self.assertFalse(wb.strip_clustering(clustered).get_layer("hidden").trainable)

    def test_freezing_and_thawing_after_clustering(self):
        source, x = models.BY_NAME["mlp"].build()
        source.trainable = False
        clustered = wb.cluster_weights(source, 4)
        self.assertEmpty(clustered.trainable_weights)
        clustered.trainable = True
        clustered.get_layer("out").trainable = False
        self.assertCountEqual(
            [v.name for v in clustered.trainable_weights],
            ["hidden_kernel_centroids", "kernel", "bias"],
        )
        before = codebooks(clustered)["hidden/kernel"].centroids
        train(clustered, x)
        self.assertNotAllClose(codebooks(clustered)["hidden/kernel"].centroids, before)

    def test_lora_adapters_train_and_are_saved_unmerged(self):
        source, x = models.BY_NAME["mlp"].build()
        source.get_layer("hidden").enable_lora(2)
        clustered = wb.cluster_weights(source, 4)
        before = codebooks(clustered)["hidden/kernel"].dense()
        train(clustered, x)
        self.assertAllEqual(codebooks(clustered)["hidden/kernel"].dense(), before)
        self.assertGreater(np.unique(clustered.get_layer("hidden").lora_kernel_b).size, 4)
        self.assertAllClose(self.reloaded(clustered)(x), clustered(x))
        self.assertAllClose(wb.strip_clustering(clustered)(x), clustered(x))


@helpers.quick
class PenaltyTest(helpers.TestCase):
    def test_regularizers_see_the_clustered_values(self):
        dense = layers.Dense(
            8, kernel_regularizer=keras.regularizers.L2(0.1), activity_regularizer="l1"
        )
        clustered, x = wb.cluster_weights(sequential((6,), dense), 3), normal(4, 6)
        stripped = wb.strip_clustering(clustered)
        stripped(x)
        with tf.GradientTape() as tape:
            clustered(x)
            losses = clustered.losses
        self.assertLen(losses, 2)
        self.assertAllClose(losses, stripped.losses)
        (book,) = codebooks(clustered).values()
        gradient = tape.gradient(losses[1], helpers.named(clustered, "centroids")[0])
        self.assertAllClose(gradient, 0.2 * book.centroids * np.bincount(book.indices.ravel()))

    @parameterized.parameters(False, True)
    def test_a_bound_holds_for_the_clustered_values(self, per_channel):
        source = sequential((20,), layers.Dense(8, kernel_constraint="non_neg"))
        clustered = wb.cluster_weights(source, 4, cluster_per_channel=per_channel)
        train(clustered, normal(16, 20), 10)
        kernel = wb.strip_clustering(clustered).weights[0].numpy()
        self.assertGreaterEqual(kernel.min(), 0)
        self.assertGreater(kernel.max(), 0)

    def test_a_norm_holds_for_each_channel(self):
        dense = layers.Dense(8, kernel_constraint=keras.constraints.MaxNorm(0.2))
        clustered = wb.cluster_weights(sequential((50,), dense), 8, cluster_per_channel=True)
        train(clustered, normal(16, 50), 10, keras.optimizers.SGD(0.01))
        norms = np.linalg.norm(wb.strip_clustering(clustered).weights[0], axis=0)
        self.assertAllLess(norms, 0.21)


class ChannelTest(helpers.TestCase):
    @parameterized.named_parameters(
        ("dense", lambda: layers.Dense(5), (9,), (1,)),
        ("no_bias", lambda: layers.Conv2D(5, 3, use_bias=False), (6, 6, 2), (3,)),
        ("first", lambda: layers.Conv2D(5, 3, data_format="channels_first"), (2, 6, 6), (3,)),
        ("conv1d", lambda: layers.Conv1D(5, 3), (6, 4), (2,)),
        ("transposed", lambda: layers.Conv2DTranspose(5, 3), (6, 6, 2), (2,)),
        ("depthwise", lambda: layers.DepthwiseConv2D(3, depth_multiplier=2), (6, 6, 3), (2, 3)),
        ("heads", lambda: layers.EinsumDense("ab,bcd->acd", (2, 3)), (9,), (1, 2)),
        ("reversed", lambda: layers.EinsumDense("ab,cb->ac", 4), (9,), (0,)),
        ("embedding", lambda: layers.Embedding(5, 9), (3,), (0,)),
    )
    def test_each_channel_has_its_own_values(self, make, shape, axis):
        layer = make()
        source = sequential(shape, layer)
        clustered = wb.cluster_weights(
            source, 3, cluster_per_channel=True, overrides={type(layer): {}}
        )
        x = np.abs(normal(4, *shape))
        train(clustered, x, 2, keras.optimizers.SGD(1e-3))
        (codebook,) = codebooks(clustered).values()
        self.assertEqual(codebook.axis, axis)
        stripped = wb.strip_clustering(clustered)
        self.assertAllClose(stripped(x), clustered(x))
        kernel = stripped.weights[0].numpy()
        rows = np.moveaxis(kernel, axis, range(len(axis))).reshape(len(codebook.centroids), -1)
        self.assertEqual(max(np.unique(row).size for row in rows), 3)
        self.assertGreater(np.unique(kernel).size, 2 * len(rows))


class SparsityTest(helpers.TestCase):
    @parameterized.product(
        init=[init.name for init in wb.clustering.CentroidInitialization], per_channel=[False, True]
    )
    def test_exactly_the_same_zeros(self, init, per_channel):
        source, x = sequential((30,), layers.Dense(6, kernel_regularizer="l1")), normal(16, 30)
        kernel = normal(30, 6) * (normal(30, 6, seed=1) > 0)
        kernel[:, 0], kernel[0, 1] = 0, 1e-9
        source.weights[0].assign(kernel)
        clustered = wb.cluster_weights(
            source, 4, init, preserve_sparsity=True, cluster_per_channel=per_channel
        )
        self.assertAllEqual(wb.strip_clustering(clustered).weights[0] == 0, kernel == 0)
        train(clustered, x, 10, keras.optimizers.AdamW(0.2))
        trained = wb.strip_clustering(self.reloaded(clustered)).weights[0].numpy()
        self.assertAllEqual(trained == 0, kernel == 0)
        self.assertLessEqual(np.unique(trained[:, 2] if per_channel else trained).size, 4)

    @parameterized.parameters(256, 257)
    def test_the_widest_byte_and_the_next(self, k):
        source = sequential((40,), layers.Dense(20))
        kernel = normal(40, 20) * (normal(40, 20, seed=1) > 0)
        source.weights[0].assign(kernel)
        (book,) = codebooks(wb.cluster_weights(source, k, preserve_sparsity=True)).values()
        self.assertAllEqual(book.dense() == 0, kernel == 0)
        self.assertLen(np.unique(book.dense()), k)

    def test_a_cluster_around_zero_makes_no_new_zeros(self):
        source = sequential((3,), layers.Dense(2))
        kernel = np.array([[-0.125, 0.125], [0, 9], [9, 9]], "float32")
        source.weights[0].assign(kernel)
        (book,) = codebooks(wb.cluster_weights(source, 3, preserve_sparsity=True)).values()
        self.assertAllEqual(book.dense() == 0, kernel == 0)


if __name__ == "__main__":
    tf.test.main()
