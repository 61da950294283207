"""The files of a quantized model have its integers, its zeros and its ranges."""

from unittest import mock

import keras
import numpy as np
import onnx
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.export import runtimes
from weightbook.export._runtime import checking, errors, faults
from weightbook.export._runtime.exported_model import ExportedModel

X = helpers.normal(32, 8, 8, 8)


def source():
    def norm():
        gamma = keras.initializers.RandomUniform(0.5, 2)
        return layers.BatchNormalization(momentum=0.5, gamma_initializer=gamma)

    stack = layers.Conv2D(16, 3, use_bias=False), norm(), layers.ReLU(), layers.DepthwiseConv2D(3)
    stack += norm(), layers.ReLU(6.0), layers.ZeroPadding2D(), layers.MaxPooling2D()
    return helpers.sequential(X.shape[1:], *stack, layers.Flatten(), layers.Dense(10, "softmax"))


def with_ranges(aware):
    for _ in range(8):
        aware(X, training=True)
    return aware


def chained(**options):
    pruned = wb.pruning.prune_low_magnitude(source(), wb.pruning.ConstantSparsity(0.75, 0))
    pruned(X, training=True)
    return with_ranges(wb.quantization.quantize_model(wb.cluster_weights(pruned, 5), **options))


class TrainedTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.path = helpers.temp_dir(self) / "model"

    def assertRoundsAsInKeras(self, outputs, aware, x=X):
        """It is nearer to the quantized model than floats between the layers are."""
        in_floats = wb.quantization.strip_quantization(aware)(x)
        self.assertLess(
            runtimes.error(outputs, aware(x)), runtimes.error(in_floats, aware(x)) * 0.75
        )

    def test_litert_has_the_zeros_and_clusters_in_integer_ops(self):
        aware = chained()
        self.assertEmpty(wb.export.save_litert(aware, self.path, encoding="int8").slow)
        (conv, _), _, (dense, _) = runtimes.litert_kernels(self.path)
        for integers in conv, dense:
            self.assertEqual((np.mean(integers == 0), len(np.unique(integers))), (0.75, 5))
        ops, _ = runtimes.litert_ops(self.path)
        self.assertEqual((ops["QUANTIZE"], ops["DEQUANTIZE"], ops["MUL"]), (1, 1, 0))
        self.assertRoundsAsInKeras(runtimes.run_litert(self.path, X)[0], aware)

    def test_one_scale_and_four_bits_even_with_negative_factors(self):
        model = source()
        model.layers[1].gamma.assign(helpers.normal(16))
        scheme = wb.quantization.DefaultNBitQuantizeScheme(True, num_bits_weight=4)
        annotated = wb.quantization.quantize_annotate_model(model)
        aware = with_ranges(wb.quantization.quantize_apply(annotated, scheme))
        wb.export.save_litert(
            aware, self.path, encoding="int8", calibration_data=100 * X, check=False
        )
        for integers, scales in runtimes.litert_kernels(self.path):
            self.assertEqual((np.abs(integers).max(), len(scales)), (7, 1))
        self.assertRoundsAsInKeras(runtimes.run_litert(self.path, X)[0], aware)

    def test_products_of_sequences_and_the_tanh_between_them_are_in_integers(self):
        stack = layers.Dense(16, "tanh"), layers.Dense(16, "relu"), layers.Dense(4)
        model, x = helpers.sequential((None, 8), *stack), X[:, 0]
        for layer in stack:
            layer.bias.assign(helpers.normal(layer.units) / 4)
        aware = wb.quantization.quantize_model(wb.cluster_weights(model, 4))
        aware(x, training=True)
        self.assertEmpty(wb.export.save_litert(aware, self.path, encoding="int8").slow)
        ops, _ = runtimes.litert_ops(self.path)
        self.assertEqual((ops["QUANTIZE"], ops["DEQUANTIZE"], ops["ADD"]), (1, 1, 0))
        self.assertRoundsAsInKeras(runtimes.run_litert(self.path, x)[0], aware, x)

    def test_micro(self):
        runtimes.skip_without_micro(self)
        aware = chained()
        wb.export.save_litert(aware, self.path, encoding="micro", check=False)
        runtimes.assert_compressed(self, self.path, wb.quantization.bits(aware))
        self.assertRoundsAsInKeras(runtimes.run_micro(self.path, X), aware)

    def test_onnx_runtime_fuses_every_product_into_an_integer_kernel(self):
        aware = chained(overrides={layers.DepthwiseConv2D: {"bits": 4}})
        self.assertEmpty(wb.export.save_onnx(aware, self.path).slow)
        self.assertRoundsAsInKeras(*runtimes.run_onnx(self.path, X).values(), aware)
        graph = runtimes.fused_onnx_graph(self.path)
        constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
        products = [node for node in graph.node if node.op_type in ("QLinearConv", "QGemm")]
        conv, depthwise, dense = (constants[node.input[3]] for node in products)
        self.assertEqual((depthwise.dtype, np.abs(depthwise).max()), (np.int8, 7))
        for integers in conv, dense:
            self.assertEqual((np.mean(integers == 128), len(np.unique(integers))), (0.75, 5))

    def test_the_check_allows_for_as_much_noise_as_the_model_has(self):
        x = X[:, 0, 0]

        def noise(depth):
            start = {"kernel_initializer": keras.initializers.RandomNormal(0, 0.5, seed=0)}
            stack = (layers.Dense(64, "tanh", **start) for _ in range(depth))
            aware = wb.quantization.quantize_model(helpers.sequential((8,), *stack))
            aware(x, training=True)
            exported = ExportedModel.of(aware, "test")
            ((name, endpoint),) = exported.endpoints.items()
            examples = {name: [dict.fromkeys(endpoint.specs, row[None]) for row in x]}
            return checking.Checker(exported, examples, set()).noise

        self.assertLess(noise(1), faults.GOOD)
        self.assertBetween(noise(8), 0.15, 0.5)

    @parameterized.parameters(wb.export.save_onnx, wb.export.save_litert)
    def test_the_default_file_rounds_as_trained_and_so_does_one_in_floats(self, save):
        aware = wb.quantization.quantize_model(helpers.sequential((8,), layers.Dense(8)))
        aware(X[0, 0] / 100, training=True)  # These ranges take it far from its float self.

        def outputs():
            if save is wb.export.save_onnx:
                return next(iter(runtimes.run_onnx(self.path, X[1, 0]).values()))
            return runtimes.run_litert(self.path, X[1, 0])[0]

        self.assertEmpty(save(aware, self.path).slow)
        keys = wb.quantization.bits(aware)
        runtimes.assert_compressed(self, self.path, keys, integer=keys)
        self.assertLess(runtimes.error(outputs(), aware(X[1, 0])), 0.01)
        outcomes, run = [checking.Outcome(errors.Error(0.5, "output"))], checking.Checker.run
        self.enter_context(
            mock.patch.object(checking.Checker, "run", lambda *a: (outcomes or [run(*a)]).pop())
        )
        with self.assertWarnsRegex(UserWarning, "by 50.*compute in floats"):
            self.assertNotEmpty(save(aware, self.path).float_layers)
        self.assertLess(runtimes.error(outputs(), aware(X[1, 0])), 0.01)

    def test_dilated_convolutions_and_dead_filters_stay_in_integers(self):
        options = {"padding": "same", "dilation_rate": 2, "bias_initializer": "ones"}
        conv = layers.Conv2D(8, 3, activation="relu", **options)
        model = helpers.sequential(X.shape[1:], conv, layers.Conv2D(4, 1))
        conv.kernel.assign(
            conv.kernel * np.float32([1e-9] * 3 + [1] * 5)
        )  # As weight decay leaves.
        aware = with_ranges(wb.quantization.quantize_model(model))
        wb.export.save_litert(aware, self.path, check=False)
        self.assertEqual(runtimes.litert_products(self.path), {("int8", "int8"): 2})
        self.assertLess(runtimes.error(runtimes.run_litert(self.path, X)[0], aware(X)), 0.01)
        wb.export.save_onnx(aware, self.path, check=False)
        ops = [node.op_type for node in runtimes.fused_onnx_graph(self.path).node]
        self.assertEqual(ops.count("QLinearConv"), 2)
        self.assertLess(runtimes.error(*runtimes.run_onnx(self.path, X).values(), aware(X)), 0.01)

    @helpers.quick
    def test_a_model_that_has_no_ranges_yet_needs_data(self):
        with self.assertRaisesRegex(ValueError, "needs calibration_data.*has been trained"):
            wb.export.save_litert(
                wb.quantization.quantize_model(source()), self.path, encoding="int8"
            )


if __name__ == "__main__":
    tf.test.main()
