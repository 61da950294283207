"""Which values are pruned, against NumPy."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.helpers import normal, sequential
from weightbook.pruning import (
    ConstantSparsity,
    PruneForLatencyOnXNNPack,
    _masks,
    prune_low_magnitude,
    strip_pruning,
)


def kernel_after_one_call(model, *arguments, **options):
    pruned = prune_low_magnitude(model, *arguments, **options)
    pruned(np.zeros((1, *model.input_shape[1:]), "float32"), training=True)
    return strip_pruning(pruned).weights[0].numpy()


@helpers.quick
class MasksTest(helpers.TestCase):
    def test_exactly_the_largest_are_kept_whatever_the_ties_and_sizes(self):
        rng = np.random.default_rng(0)
        for _ in range(40):
            size, sparsity = int(rng.integers(1, 300)), np.float32(rng.random())
            sizes = np.abs(rng.normal(size=size)).round(rng.integers(3)) * 10.0 ** rng.integers(
                -30, 30
            )
            sizes, expected = sizes.astype("float32"), np.zeros(size, bool)
            count = max(1, round(size * float(1 - sparsity)))
            expected[np.argsort(-sizes, kind="stable")[:count]] = True
            self.assertAllEqual(_masks.by_value(tf.constant(sizes), sparsity), expected)

    @parameterized.parameters(("AVG", np.mean), ("MAX", np.max))
    def test_blocks_and_the_short_ones_at_the_edges(self, pooling_type, pool):
        model = sequential((4, 4, 7), layers.Conv2D(10, 1))
        values = model.weights[0].numpy()[0, 0]
        blocks = [np.s_[i : i + 2, j : j + 4] for i in range(0, 7, 2) for j in range(0, 10, 4)]
        for block in sorted(blocks, key=lambda block: pool(np.abs(values[block])))[:9]:
            values[block] = 0
        kernel = kernel_after_one_call(model, ConstantSparsity(0.75, 0), (2, 4), pooling_type)
        self.assertAllEqual(kernel[0, 0], values)

    @parameterized.parameters((2, 4), (1, 3))
    def test_m_by_n_runs_along_the_inputs(self, m, n):
        model = sequential((4, 4, 10), layers.Conv2D(3, 2))
        values = model.weights[0].numpy()
        for row, column, unit in np.ndindex(2, 2, 3):
            for start in range(0, 10, n):
                run = values[row, column, start : start + n, unit]
                run[np.argsort(-np.abs(run))[n - m :]] = 0
        self.assertAllEqual(kernel_after_one_call(model, sparsity_m_by_n=(m, n)), values)

    def test_a_kernel_of_zeros_is_not_pruned_until_it_has_trained(self):
        model = sequential((6,), layers.Dense(8, kernel_initializer="zeros"))
        pruned = prune_low_magnitude(model, ConstantSparsity(0.5, 0, frequency=3))
        helpers.train(pruned, normal(16, 6), steps=3)
        self.assertEqual(list(wb.pruning.sparsity(pruned).values()), [0.5])

    def test_overrides_and_min_size(self):
        stack = [
            layers.Dense(units, name=name) for units, name in zip((8, 8, 8, 1), "abcd", strict=True)
        ]
        overrides = {"a": {"pruning_schedule": ConstantSparsity(0.25, 0)}, "b": None}
        pruned = prune_low_magnitude(sequential((8,), *stack), overrides=overrides, min_size=9)
        for model in pruned, self.reloaded(pruned):
            model(normal(2, 8), training=True)
            self.assertEqual(wb.pruning.sparsity(model), {"a/kernel": 0.25, "c/kernel": 0.5})

    def test_a_few_zeros_in_a_bias_are_not_taken_for_pruning(self):
        model = sequential((6,), layers.Dense(8, name="a"))
        for zeros, expected in (2, {}), (4, {"a/bias": 0.5}):
            model.layers[0].bias.assign(np.arange(1.0, 9) * (np.arange(8) >= zeros))
            self.assertEqual(wb.pruning.sparsity(model), expected)

    def test_single_layers_and_lists_that_are_built_later(self):
        first = prune_low_magnitude(layers.Dense(8, use_bias=False, name="a"), input_shape=(6,))
        rest = prune_low_magnitude(
            [layers.ELU(), layers.Dense(4, name="b")], sparsity_m_by_n=(3, 4)
        )
        model = self.reloaded(keras.Sequential([first, *rest]))
        helpers.train(model, normal(8, 6), steps=2)
        stripped = strip_pruning(model)
        self.assertEqual(wb.pruning.sparsity(stripped), {"a/kernel": 0.5, "b/kernel": 0.75})
        self.assertEqual(list(map(type, stripped.layers)), [layers.Dense, layers.ELU, layers.Dense])

    @parameterized.parameters(
        ({"pruning_schedule": 0.5}, "must be a PruningSchedule"),
        ({"block_size": 4}, "block_size must be two integers"),
        ({"block_pooling_type": "MIN"}, "one of AVG, MAX"),
        ({"sparsity_m_by_n": (4, 4)}, "m must be less"),
        ({"sparsity_m_by_n": (2, 4), "block_size": (1, 4)}, "not both"),
        ({"pruning_policy": "xnnpack"}, "must be a PruningPolicy"),
        ({"blocksize": (1, 4)}, "Did you mean block_size"),
    )
    def test_bad_arguments(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            prune_low_magnitude(sequential((6,), layers.Dense(4)), **options)


@helpers.quick
class PolicyTest(helpers.TestCase):
    def model(self, middle, padding=1, pools=True):
        image = keras.Input((16, 16, 3))
        x = layers.Conv2D(8, 3, 2)(layers.ZeroPadding2D(padding)(image))
        x = x + layers.Conv2D(8, 1, name="pointwise")(middle(layers.BatchNormalization()(x)))
        x = layers.GlobalAveragePooling2D(keepdims=True)(x) if pools else x
        return keras.Model(image, layers.Dense(4)(layers.Flatten()(x)))

    def test_only_pointwise_convolutions_are_pruned(self):
        block = keras.Sequential(
            [layers.ZeroPadding2D(2), layers.DepthwiseConv2D(5), layers.ReLU()]
        )
        pruned = prune_low_magnitude(self.model(block), pruning_policy=PruneForLatencyOnXNNPack())
        self.assertEqual(list(wb.pruning.sparsity(pruned)), ["pointwise/kernel"])

    def test_a_model_that_the_sparse_kernels_cannot_run(self):
        for model, message in [
            (self.model(layers.Conv2D(8, 3, padding="same", name="wide")), "cannot run wide"),
            (self.model(layers.Activation("tanh", name="tanh")), "cannot run tanh"),
            (self.model(layers.ReLU(), padding=2), "cannot run conv2d"),
            (self.model(layers.ReLU(), pools=False), "needs a GlobalAveragePooling2D"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                prune_low_magnitude(model, pruning_policy=PruneForLatencyOnXNNPack())


if __name__ == "__main__":
    tf.test.main()
