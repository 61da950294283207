"""Which activations are rounded, and how their ranges are learned."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

from tests import helpers
from tests.helpers import normal, sequential
from weightbook.quantization import quantize_model
from weightbook.quantization._wrapper import ranges_of


def sites(model, **options):
    found = ranges_of(quantize_model(model, **options)).sites
    return [f"{site.layer} {site.place}" for site in found]


@helpers.quick
class PlacementTest(helpers.TestCase):
    def test_nothing_is_rounded_within_what_a_converter_fuses(self):
        model = sequential(
            (8, 8, 3),
            layers.Rescaling(0.5, name="rescale"),
            layers.Conv2D(4, 3),
            layers.BatchNormalization(),
            layers.ReLU(6.0, name="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(3, "softmax", name="out"),
        )
        expected = "rescale input 0", "rescale output 0", "relu output 0", "out before activation"
        self.assertCountEqual(sites(model), expected)

    def test_a_tensor_with_two_uses_is_not_fused(self):
        x = keras.Input((6,))
        product = layers.Dense(6, name="dense")(x)
        y = layers.Add(name="add")(
            [product, layers.Dense(6, name="second")(layers.ReLU(name="relu")(product))]
        )
        outputs = (f"{name} output 0" for name in ("dense", "relu", "second", "add"))
        self.assertCountEqual(sites(keras.Model(x, y)), ["dense input 0", *outputs])

    def test_a_residual_on_its_way_to_a_layer_norm_stays_in_floats(self):
        x = keras.Input((6,))
        y = layers.LayerNormalization(name="norm")(layers.Dense(6, name="dense")(x) + x)
        model = keras.Model(x, layers.Dense(2, name="out")(y))
        self.assertCountEqual(sites(model), ["dense input 0", "norm output 0", "out output 0"])

    def test_nothing_is_rounded_in_a_loop_where_only_the_first_step_could_be_seen(self):
        stack = layers.Masking(), layers.GRU(4, name="gru"), layers.Dense(2, name="out")
        self.assertCountEqual(sites(sequential((5, 3), *stack)), ["gru output 0", "out output 0"])

    def test_raw_features_and_ids_in_floats_are_never_rounded(self):
        x = keras.Input((4,))
        features = layers.Normalization(mean=[0, 1e3, 5, 0], variance=[1, 1e6, 2, 1], name="norm")(
            x
        )
        embedded = layers.Flatten()(layers.Embedding(1000, 2, name="embed")(x))
        outputs = [
            layers.Dense(1, name=name)(y)
            for name, y in zip("abc", (features, embedded, x), strict=True)
        ]
        inputs = "norm output 0", "embed output 0", "c input 0"
        expected = *inputs, *(f"{name} output 0" for name in "abc")
        self.assertCountEqual(sites(keras.Model(x, outputs)), expected)

    def test_a_layer_that_is_left_out_has_float_products(self):
        model = sequential((6,), layers.Dense(4, name="a"), layers.Dense(4, name="b"))
        self.assertCountEqual(sites(model, overrides={"a": None}), ["a output 0", "b output 0"])

    def test_a_model_that_cannot_be_traced_says_so(self):
        eager = layers.Lambda(lambda x: tf.constant(x.numpy()), output_shape=(4,))
        with self.assertWarnsRegex(UserWarning, "Only the weights of .* are quantized"):
            self.assertEmpty(sites(sequential((6,), layers.Dense(4), eager)))


@helpers.quick
class RangesTest(helpers.TestCase):
    def identity(self):
        dense = layers.Dense(4, use_bias=False, kernel_initializer="identity")
        return quantize_model(sequential((4,), dense))

    @parameterized.parameters(lambda f: f, tf.function)
    def test_a_range_is_the_mean_of_the_extremes_in_training(self, decorate):
        aware, x = self.identity(), normal(500, 4)
        self.assertAllClose(aware(x), x)
        call = decorate(lambda x, training: aware(x, training=tf.constant(training)))
        for batch, training in (
            (x, True),
            (9 * x, False),
            (x * np.inf, True),
            (x[:0], True),
            (3 * x, True),
        ):
            call(batch, training)
        low, high = 2 * x.min(), 2 * x.max()
        self.assertAllClose(ranges_of(aware).extents[0], [-low, high])

        expected = 3 * x
        for below, above in ranges_of(aware).extents.numpy():
            step = (below + above) / 255
            zero = np.rint(below / step)
            expected = np.rint(expected / step).clip(-zero, 255 - zero) * step
        self.assertAllClose(aware(3 * x), expected, atol=1e-5)

    def test_each_input_has_its_range_however_it_is_passed(self):
        inputs = [keras.Input((4,), name=name) for name in "ba"]
        aware = quantize_model(keras.Model(inputs, [layers.Dense(2)(x) for x in inputs]))
        large, small = 100 * normal(8, 4), normal(8, 4)
        expected = aware([large, small])
        aware({"a": small, "b": large}, training=True)
        for actual, floats in zip(aware(inputs=[large, small]), expected, strict=True):
            error = np.abs(actual - floats).max() / np.abs(floats).max()
            self.assertBetween(error, 1e-4, 0.02)

    def test_a_frozen_model_keeps_its_ranges(self):
        aware, x = self.identity(), normal(8, 4)
        aware(x, training=True)
        expected, aware.trainable = aware(x), False
        aware(5 * x, training=True)
        self.assertAllEqual(aware(x), expected)

    def test_padding_masks_pass_through(self):
        stack = (
            layers.Embedding(9, 4, mask_zero=True),
            layers.Dense(4),
            layers.GlobalAveragePooling1D(),
        )
        aware = quantize_model(sequential((None,), *stack, dtype="int32"))
        aware(np.arange(9)[None], training=True)
        self.assertAllClose(aware(np.array([[3, 5, 0, 0]])), aware(np.array([[3, 5]])))


if __name__ == "__main__":
    tf.test.main()
