"""Each step keeps what the earlier ones made, with or without stripping in between."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.helpers import normal, sequential
from weightbook import _wrappers
from weightbook.pruning import prune_low_magnitude, strip_pruning
from weightbook.quantization import quantize_model, strip_quantization

X = normal(16, 24)


def source():
    return sequential((24,), layers.Dense(12, "tanh", name="a"), layers.Dense(3, name="b"))


def trained(model):
    """In a custom loop, which is quicker for so few steps."""
    optimizer, variables = keras.optimizers.SGD(0.3), model.trainable_variables
    for _ in range(3):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(X, training=True) - X[:, :3]))
        optimizer.apply(tape.gradient(loss, variables), variables)
    return model


def kernel(model):
    return _wrappers.strip(model).weights[0].numpy()


class StackingTest(helpers.TestCase):
    def assertKeeps(self, model, zeros, k, axis=None):
        """Training moves the kernel, and leaves it with these zeros and at most k values."""
        before, after = kernel(model), kernel(trained(model))
        self.assertNotAllClose(after, before, atol=1e-4)
        self.assertFalse(after[zeros].any())
        for codebook in [after] if axis is None else after.T:
            self.assertLessEqual(len(np.unique(codebook)), k)

    @parameterized.product(between=["nothing", "stripping", "a file"], per_channel=[False, True])
    def test_the_whole_chain(self, between, per_channel):
        def passed(model):
            model = model if between == "nothing" else _wrappers.strip(model)
            return self.reloaded(model) if between == "a file" else model

        pruned = trained(prune_low_magnitude(source()))
        zeros, axis = kernel(pruned) == 0, 1 if per_channel else None
        clustered = wb.cluster_weights(passed(pruned), 4, cluster_per_channel=per_channel)
        self.assertKeeps(clustered, zeros, 4, axis)
        aware = quantize_model(passed(clustered))
        self.assertAllClose(kernel(aware), kernel(clustered), atol=0.01)
        self.assertKeeps(aware, zeros, 4, axis)
        self.assertAllEqual(kernel(aware) == 0, zeros)

    @parameterized.parameters(False, True)
    @helpers.quick
    def test_zeros_alone_and_clusters_alone(self, is_stripped):
        pruned, clustered = trained(prune_low_magnitude(source())), wb.cluster_weights(source(), 5)
        zeros = kernel(pruned) == 0
        if is_stripped:
            pruned, clustered = strip_pruning(pruned), wb.strip_clustering(clustered)
        self.assertKeeps(quantize_model(pruned, bits=4), zeros, 15, axis=1)
        self.assertKeeps(quantize_model(clustered), [], 5)

    def test_stripping_one_step_leaves_the_others(self):
        pruned = trained(prune_low_magnitude(source()))
        aware, zeros = trained(quantize_model(wb.cluster_weights(pruned, 4))), kernel(pruned) == 0
        for strip, left in [
            (strip_pruning, ["QuantizedModel", "ClusteredModel"]),
            (wb.strip_clustering, ["QuantizedModel", "PrunedModel"]),
            (strip_quantization, ["ClusteredModel", "PrunedModel"]),
            (lambda model: strip_pruning(wb.strip_clustering(model)), ["QuantizedModel"]),
        ]:
            stripped = strip(aware)
            self.assertEqual([type(x).__name__ for x in _wrappers.wrappers(stripped)], left)
            self.assertAllClose(kernel(stripped), kernel(aware), atol=1e-7)
            if "QuantizedModel" in left:
                self.assertAllEqual(self.reloaded(stripped)(X), aware(X))
            self.assertKeeps(stripped, zeros, 4)

    def test_a_model_that_cannot_be_copied_is_stripped_from_the_outside_in(self):
        dense = layers.Dense(3)

        class Outer(keras.Model):
            def call(self, x):
                return dense(x)

        model = Outer()
        model.dense = dense
        model(X)
        pruned = trained(prune_low_magnitude(model, in_place=True))
        clustered = wb.cluster_weights(pruned, 4, in_place=True)
        expected = trained(clustered)(X)
        with self.assertRaisesRegex(ValueError, "strip its last step first"):
            strip_pruning(clustered)
        self.assertIs(wb.strip_clustering(clustered), pruned)
        self.assertAllEqual(pruned(X), expected)
        self.assertIs(strip_pruning(trained(pruned)), model)
        self.assertEqual(np.mean(dense.kernel.numpy() == 0), 0.5)

    def test_pruning_a_stripped_model_keeps_its_clusters(self):
        pruned = trained(prune_low_magnitude(wb.strip_clustering(wb.cluster_weights(source(), 6))))
        self.assertEqual(np.mean(zeros := kernel(pruned) == 0), 0.5)
        self.assertKeeps(self.reloaded(pruned), zeros, 6)

    @parameterized.parameters(("litert", "channel"), (None, "group"))
    def test_the_scales_from_compress_are_kept(self, runtime, granularity):
        plan = {"a/kernel": {"bits": 2, "granularity": granularity}}
        small = wb.compress(source(), plan=plan, runtime=runtime)
        for model in small, wb.strip_clustering(small):
            aware = quantize_model(model)
            self.assertAllEqual(kernel(aware), kernel(small))
            self.assertKeeps(self.reloaded(aware), [], 4, axis=1)

    @helpers.quick
    def test_the_wrong_order_is_refused(self):
        clustered, aware = wb.cluster_weights(source(), 4), quantize_model(source())
        with self.assertRaisesRegex(ValueError, "already clustered. Call strip_clustering first"):
            prune_low_magnitude(clustered)
        for call in (
            prune_low_magnitude,
            lambda x: wb.cluster_weights(x, 4),
            lambda x: wb.compress(x, bits=4),
        ):
            with self.assertRaisesRegex(ValueError, "already quantized. Call strip_quantization"):
                call(aware)

    def test_zeros_are_lost_only_on_request(self):
        pruned = trained(prune_low_magnitude(source()))
        freed = wb.cluster_weights(pruned, 4, overrides={"*": {"preserve_sparsity": False}})
        self.assertTrue(kernel(trained(freed)).all())
        with self.assertRaisesRegex(ValueError, "a/kernel is pruned, and would lose its zeros"):
            wb.cluster_weights(pruned, 2)

    @parameterized.parameters(
        lambda x: wb.cluster_weights(wb.pruning.strip_pruning(x), 4, overrides={"a": None}),
        lambda x: wb.pruning.strip_pruning(wb.cluster_weights(x, 4, overrides={"a": None})),
        lambda x: prune_low_magnitude(wb.pruning.strip_pruning(x), overrides={"a": None}),
    )
    def test_a_weight_that_a_later_step_leaves_alone_keeps_its_zeros(self, step):
        before = kernel(pruned := trained(prune_low_magnitude(source())))
        after = kernel(trained(self.reloaded(step(pruned))))
        self.assertAllEqual(after == 0, before == 0)
        self.assertNotAllClose(after, before)

    def test_a_part_is_not_saved_without_the_ranges(self):
        part = sequential((24,), trained(quantize_model(source())).get_layer("a"))
        for name in "part.keras", "part.h5":
            with self.assertRaisesRegex(ValueError, "a is saved without .* strip_quantization"):
                part.save(helpers.temp_dir(self) / name)
        stripped = self.reloaded(wb.quantization.strip_quantization(part))
        self.assertAllClose(kernel(stripped), kernel(part))

    def test_pruning_does_not_drop_a_codebook_that_cannot_hold_zeros(self):
        grouped = wb.compress(
            source(), overrides={"a": {"bits": 2, "granularity": "group"}}, bits=2
        )
        with self.assertRaisesRegex(ValueError, "a/kernel has a codebook .* cannot hold zeros"):
            prune_low_magnitude(wb.strip_clustering(grouped))

    @parameterized.parameters("zeros", keras.initializers.Identity(2.0))
    def test_an_initializer_is_not_taken_for_pruning_or_clustering(self, initializer):
        model = sequential((24,), layers.Dense(3, kernel_initializer=initializer))
        self.assertGreater(len(np.unique(kernel(trained(quantize_model(model))))), 20)


if __name__ == "__main__":
    tf.test.main()
