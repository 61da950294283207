"""How the weights are stored, and how the activations are computed, are separate choices."""

import collections
import zlib

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.export import runtimes
from tests.helpers import normal, sequential

X = normal(60, 6, 6, 32)


def small_cnn():
    stack = layers.Conv2D(32, 3, activation="relu"), layers.Flatten(), layers.Dense(64, "tanh")
    return sequential(X.shape[1:], *stack, layers.Dense(8))


class ActivationsTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.path = helpers.temp_dir(self) / "model"

    @parameterized.parameters((4, "int8", 0.04), (2, "int8", 0.04), (8, "int16", 0.001))
    def test_static_activations_in_litert(self, bits, activations, limit):
        small = wb.compress(small_cnn(), bits=bits, runtime="litert", activations=activations)
        report = wb.export.save_litert(
            small, self.path, activations=activations, calibration_data=X
        )
        self.assertEqual(runtimes.litert_products(self.path), {(activations, f"int{bits}"): 3})
        self.assertEqual(report.oldest_version, "2.1.2" if bits == 2 else "1.1.2")
        ops, _ = runtimes.litert_ops(self.path)
        self.assertEqual((ops["QUANTIZE"], ops["DEQUANTIZE"]), (1, 1))
        self.assertLess(runtimes.error(runtimes.run_litert(self.path, X)[0], small(X)), limit)
        self.assertLess(report.file_bytes, bits / 8 * small_cnn().count_params() + 7000)

    @parameterized.parameters(4, 2)
    def test_static_activations_in_onnx(self, bits):
        small = wb.compress(small_cnn(), bits=bits, runtime="onnx", activations="int8")
        report = wb.export.save_onnx(small, self.path, activations="int8", calibration_data=X)
        ops = collections.Counter(x.op_type for x in runtimes.fused_onnx_graph(self.path).node)
        self.assertEqual((ops["QLinearConv"], ops["QGemm"] + ops["QLinearMatMul"]), (1, 2))
        self.assertLess(runtimes.error(*runtimes.run_onnx(self.path, X).values(), small(X)), 0.04)
        self.assertLess(report.file_bytes, bits / 8 * small_cnn().count_params() + 8000)

    def test_blocks_get_8_bits_for_static_activations_and_the_report_says_why(self):
        blocks = {layers.Dense: {"bits": 4, "granularity": "block"}}
        small = wb.compress(small_cnn(), bits=4, runtime="litert", overrides=blocks)
        report = wb.export.save_litert(small, self.path, activations="int8", calibration_data=X)
        self.assertEqual(runtimes.litert_products(self.path)["int8", "int8"], 2)
        self.assertRegex(str(report), "at 8 bits .*dense.*Give compress the same `activations`")

    def test_float_activations_round_nothing(self):
        small = wb.compress(small_cnn(), bits=4, runtime="litert")
        report = wb.export.save_litert(small, self.path, activations="float")
        self.assertAllClose(runtimes.run_litert(self.path, X)[0], small(X), atol=1e-5)
        self.assertLess(report.file_bytes, small_cnn().count_params())

    @parameterized.parameters(wb.export.save_litert, wb.export.save_onnx)
    def test_clusters_in_int8_need_no_data_and_zip_to_near_their_packed_size(self, save):
        stack = layers.Dense(512, "relu"), layers.BatchNormalization(), layers.Dense(256)
        clustered, x = wb.cluster_weights(sequential((384,), *stack), 16), normal(9, 384)
        report = save(clustered, self.path, encoding="int8", activations="dynamic")
        self.assertEqual(report.slow, {})
        if save is wb.export.save_litert:
            (outputs,) = runtimes.run_litert(self.path, x)
            self.assertEqual(runtimes.litert_products(self.path), {("float32", "int8"): 2})
            self.assertNotIn("FULLY_CONNECTED", runtimes.litert_ops(self.path)[1])
            kernels = [integers for integers, _ in runtimes.litert_kernels(self.path)]
        else:
            (outputs,) = runtimes.run_onnx(self.path, x).values()
            graph = runtimes.fused_onnx_graph(self.path)
            names = [n.input[1] for n in graph.node if n.op_type == "DynamicQuantizeMatMul"]
            kernels = [
                np.frombuffer(c.raw_data, "i1") for c in graph.initializer if c.name in names
            ]
        self.assertEqual([len(np.unique(kernel)) for kernel in kernels], [16, 16])
        self.assertLess(runtimes.error(outputs, clustered(x)), 0.03)
        wb.export.save_packed(clustered, packed := self.path.parent / "packed.safetensors")
        self.assertLess(len(zlib.compress(self.path.read_bytes())), 1.3 * packed.stat().st_size)


if __name__ == "__main__":
    tf.test.main()
