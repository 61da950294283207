"""An ONNX file has the ops that its runtime is fastest with, and they give Keras's result."""

import keras
import numpy as np
from absl.testing import absltest
from keras import layers, ops

import weightbook as wb
from tests import helpers
from tests.export import runtimes
from tests.export.lowering_test import with_weights
from tests.helpers import normal, sequential


class OnnxGraphsTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.path = helpers.temp_dir(self) / "model.onnx"

    def assert_same(self, model, x, limit=1e-4):
        actual = runtimes.run_onnx(self.path, x).values()
        for y, expected in zip(actual, keras.tree.flatten(model(x)), strict=True):
            self.assertLess(runtimes.error(y, expected), limit)

    def test_recurrent_layers_are_single_ops_with_any_mask(self):
        x = keras.Input((None, 6))
        masked, states = layers.Masking()(x), layers.Dense(5)(x[:, 0] + 1)
        everything = {"return_sequences": True, "return_state": True}
        outputs = [
            layers.LSTM(5)(x),
            layers.GRU(5, **everything)(x, initial_state=states),
            layers.LSTM(5, **everything)(masked, initial_state=[states, 2 * states]),
            layers.LSTM(5, go_backwards=True, use_bias=False)(masked),
            layers.GRU(5, reset_after=False)(masked),
            layers.GRU(5, zero_output_for_mask=True)(masked),
            layers.Bidirectional(layers.GRU(5, return_sequences=True))(masked),
            layers.Bidirectional(layers.LSTM(5))(masked),
            layers.LSTM(5, activation="relu")(x),
        ]
        model = with_weights(keras.Model(x, keras.tree.flatten(outputs)))
        clustered = wb.cluster_weights(model, 4)
        wb.export.save_onnx(clustered, self.path, check=False)
        found = runtimes.onnx_ops(self.path)
        self.assertEqual([found[op] for op in ("LSTM", "GRU", "Loop")], [5, 5, 1])
        runtimes.assert_compressed(self, self.path, wb.clustering.codebooks(clustered))
        for length in 1, 7:
            data = normal(12, length, 6)
            data[np.random.default_rng(0).random((12, length)) < 0.4] = 0
            data[3] = 0
            self.assert_same(clustered, data)

    def test_a_recurrent_layer_keeps_its_bits(self):
        model = sequential((9, 128), layers.LSTM(128, return_sequences=True), layers.GRU(128))
        small = wb.compress(model, bits=4, runtime="onnx")
        report = wb.export.save_onnx(small, self.path)
        self.assertLess(report.file_bytes, 0.65 * model.count_params())
        self.assert_same(small, normal(3, 9, 128))

    def test_norms_gates_pooling_and_attention_are_fused(self):
        x = keras.Input((6, 6, 8))
        y = layers.Conv2D(16, 3, activation="hard_silu")(x)
        pooled = layers.GlobalAveragePooling2D(keepdims=True)(y)
        y = layers.Conv2D(16, 1)(y * layers.Conv2D(16, 1, activation="hard_sigmoid")(pooled))
        y = layers.LayerNormalization()(layers.Reshape((16, 16))(y) + 100)
        y = layers.Reshape((16, 2, 8))(layers.Dense(16, activation="gelu")(y))
        clustered = wb.cluster_weights(
            with_weights(keras.Model(x, ops.dot_product_attention(y, y, y))), 16
        )
        wb.export.save_onnx(clustered, self.path, encoding="dense")
        self.assert_same(clustered, normal(3, 6, 6, 8), 1e-3)
        found = runtimes.onnx_ops(self.path)
        counts = {"HardSigmoid": 2, "GlobalAveragePool": 1, "LayerNormalization": 1, "Einsum": 0}
        self.assertEqual({op: found[op] for op in counts}, counts)
        fused = {node.op_type for node in runtimes.fused_onnx_graph(self.path).node}
        self.assertNoCommonElements(fused, ["Erf", "Clip", "SkipLayerNormalization"])

    def test_a_convolution_of_a_small_image_stays_in_floats(self):
        model = sequential((8, 8, 64), layers.Conv2D(64, 3))
        small = wb.compress(model, bits=4, runtime="onnx")
        wb.export.save_onnx(small, self.path)
        runtimes.assert_compressed(self, self.path, wb.clustering.codebooks(small))
        self.assertEqual(runtimes.onnx_ops(self.path)["Conv"], 1)

    def test_a_large_token_or_image_costs_the_others_nothing(self):
        convolutions = layers.Conv2D(64, 1), layers.Conv2D(64, 3, 2, "same"), layers.Conv2D(64, 3)
        for model in sequential((9, 128), layers.Dense(96)), sequential((40, 40, 4), *convolutions):
            small = wb.compress(model, bits=4, runtime="onnx")
            wb.export.save_onnx(small, self.path)
            count = runtimes.onnx_ops(self.path)["MatMulIntegerToFloat"]
            self.assertEqual(count, min(len(model.layers), 2))
            x = normal(3, *model.input_shape[1:])
            x[0] *= 1e4
            x[2] = 0
            (y,) = runtimes.run_onnx(self.path, x).values()
            self.assertLess(runtimes.error(y[1:], small(x)[1:]), 0.02)


if __name__ == "__main__":
    absltest.main()
