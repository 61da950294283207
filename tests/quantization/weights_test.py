"""How weights are rounded, against NumPy; and the ways to ask for it."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.helpers import normal, sequential
from weightbook import quantization
from weightbook.quantization import (
    quantize_annotate_layer,
    quantize_apply,
    quantize_model,
    quantizers,
)


def kernel_of(aware):
    return quantization.strip_quantization(aware).weights[0].numpy()


@helpers.quick
class RoundingTest(helpers.TestCase):
    def test_eight_bits_cover_each_channel_and_the_gradient_passes_through(self):
        model = sequential((4, 4, 3), layers.DepthwiseConv2D(3, depth_multiplier=2))
        values, aware = model.weights[0].numpy(), quantize_model(model)
        scales = np.abs(values).max((0, 1)) / 127
        self.assertAllClose(kernel_of(aware), np.rint(values / scales) * scales, atol=1e-7)
        gradients = []
        for each in model, aware:
            with tf.GradientTape() as tape:
                total = tf.reduce_sum(each(normal(2, 4, 4, 3)))
            gradients.append(tape.gradient(total, each.trainable_weights))
        self.assertAllClose(*gradients)

    @parameterized.parameters((4, 15, 0.115), (2, 3, 0.44))
    def test_few_bits_lose_what_the_best_grid_does_and_only_once(self, bits, levels, error):
        model = sequential((2000,), layers.Dense(4, kernel_initializer="random_normal"))
        values, rounded = model.weights[0].numpy(), kernel_of(quantize_model(model, bits=bits))
        self.assertEqual([len(np.unique(channel)) for channel in rounded.T], [levels] * 4)
        self.assertNear(np.linalg.norm(rounded - values) / np.linalg.norm(values), error, 0.01)
        model.weights[0].assign(rounded)
        self.assertAllClose(kernel_of(quantize_model(model, bits=bits)), rounded, atol=1e-7)

    def test_one_scale_is_found_with_the_batch_norm_folded_in(self):
        norm = layers.BatchNormalization(gamma_initializer="random_normal")
        model = sequential((20,), layers.Dense(6), norm)
        annotated = quantization.quantize_annotate_model(model)
        aware = quantize_apply(annotated, quantization.Default8BitQuantizeScheme(True))
        factors = norm.gamma.numpy() / np.sqrt(1 + norm.epsilon)
        folded = model.weights[0].numpy() * factors
        scale = np.abs(folded).max() / 127
        for each in aware, self.reloaded(aware):
            self.assertAllClose(
                kernel_of(each) * factors, np.rint(folded / scale) * scale, atol=1e-7
            )

    def test_what_cannot_be_quantized(self):
        model = sequential((6,), layers.Dense(4))
        for call, message in [
            (lambda: quantize_model(model, bits=3), "bits must be 8, 4 or 2"),
            (lambda: quantize_model(layers.Dense(4)), "is a layer. Annotate it"),
            (lambda: quantize_model(keras.Sequential([layers.Dense(4)])), "is not built"),
            (lambda: quantize_model(quantize_model(model)), "already quantized"),
            (lambda: quantize_apply(model), "No layer of .* is annotated"),
            (lambda: quantization.DefaultNBitQuantizeScheme(num_bits_activation=4), "must be 8"),
            (lambda: quantize_model(model).quantize("int8"), "Call strip_quantization first"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                call()


class TwoBits(quantization.QuantizeConfig):
    """It has every method, as tfmot requires."""

    def get_weights_and_quantizers(self, layer):
        return [(layer.kernel, quantizers.LastValueQuantizer(2, False, True, True))]

    def get_activations_and_quantizers(self, layer):
        return [(layer.activation, quantizers.AllValuesQuantizer(2, False, False, False))]

    def set_quantize_weights(self, layer, quantize_weights):
        layer.kernel = quantize_weights[0]

    def set_quantize_activations(self, layer, quantize_activations):
        layer.activation = quantize_activations[0]

    def get_output_quantizers(self, layer):
        return [quantizers.FixedQuantizer(8, 0, 1, False)]

    def get_config(self):
        return {}


@helpers.quick
class ConfigTest(helpers.TestCase):
    def test_a_config_rounds_its_layer_and_the_scheme_the_others(self):
        last = quantize_annotate_layer(layers.Dense(16, "relu", name="last"), TwoBits())
        model, x = sequential((6,), layers.Dense(8, name="first"), last), normal(32, 6)
        with quantization.quantize_scope({"TwoBits": TwoBits}):
            aware = quantize_apply(quantization.quantize_annotate_model(self.reloaded(model)))
            helpers.train(aware, x, steps=2)
            copies = self.reloaded(aware), wb.strip_clustering(aware)
        self.assertEqual(quantization.bits(aware), {"first/kernel": 8})
        self.assertLen(np.unique(quantization.strip_quantization(aware).weights[2]), 3)
        self.assertBetween(len(np.unique(aware(x))), 2, 4)
        self.assertEqual(np.max(aware(x)), 1)
        self.assertIs(aware.get_layer("last").activation, keras.activations.relu)
        for copy in copies:
            self.assertAllEqual(copy(x), aware(x))

    def test_the_annotated_model_is_left_as_it_was(self):
        model, x = sequential((6,), quantize_annotate_layer(layers.Dense(4))), normal(8, 6)
        expected = model(x)
        helpers.train(quantize_apply(model), x)
        self.assertAllEqual(model(x), expected)


if __name__ == "__main__":
    tf.test.main()
