"""Integer grids in the kernels of LiteRT and ONNX Runtime."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers, ops

import weightbook as wb
from tests import helpers
from tests.export import runtimes
from tests.helpers import normal, sequential

CHOICES = [(2, "channel"), (4, "channel"), (8, "channel"), (4, "block")]
# Rounding the inputs of a product to 8 bits costs about 1%. A wrong kernel gives about 100%.
TOLERANCE = 0.03


def on_grids(model):
    """Each layer whose name starts with `cN_` gets the Nth of `CHOICES`."""
    for variable in model.weights:
        if len(variable.shape) == 1:  # A BatchNorm gets scales of both signs.
            sign = 1 if "variance" in variable.name else np.sign(normal(*variable.shape, seed=2))
            variable.assign(sign * (0.5 + np.abs(normal(*variable.shape))))
    overrides = {
        f"*c{i}_*": {"bits": b, "granularity": g}
        for i, (b, g) in enumerate(CHOICES)
        if any(each.name.startswith(f"c{i}_") for each in model.layers)
    }
    return wb.compress(model, bits=8, runtime="litert", overrides=overrides)


def convolutions(height, width):
    """Seeded random windows, strides, dilations and paddings, with and without a BatchNorm."""
    rng, image, outputs = np.random.default_rng(0), keras.Input((height, width, 32)), {}
    odd = image[..., :3]
    for i in range(16):
        strides, dilation = rng.integers(1, 4, 2).tolist(), [1, 1]
        if i % 3 == 0:
            strides, dilation = dilation, rng.integers(1, 3, 2).tolist()
        y = layers.Conv2D(
            64 if i == 14 else 5,
            [3, 4] if i == 14 else rng.integers(1, 5, 2).tolist(),
            strides,
            ["same", "valid"][rng.integers(2)],
            dilation_rate=dilation,
            name=f"c{i % 4}_{i}",
        )(image if i % 4 == 3 or i > 7 else odd)
        y = layers.BatchNormalization()(y) if rng.integers(2) else y
        outputs[f"y{i:02}"] = layers.ReLU()(y) if rng.integers(2) else y
    return keras.Model(image, outputs)


def products():
    x, outputs = keras.Input((6, 64)), {}
    for i in range(4):
        scaled = x * (1 + np.abs(normal(64)))
        y = layers.BatchNormalization()(layers.Dense(7, name=f"c{i}_scaled")(scaled[:, 0]))
        outputs[f"scaled{i}"] = layers.ReLU()(y)
        heads = layers.EinsumDense("abc,cde->abde", (6, 2, 32), name=f"c{i}_split")(x)
        outputs[f"heads{i}"] = layers.EinsumDense("abcd,cde->abe", (6, 9), name=f"c{i}_join")(heads)
        outputs[f"flat{i}"] = layers.Dense(3, "relu", name=f"c{i}_flat")(layers.Flatten()(x))
        if i < 3:
            outputs[f"odd{i}"] = layers.Dense(5, name=f"c{i}_odd")(x[..., :21])
    return keras.Model(x, outputs)


@keras.saving.register_keras_serializable("tests")
class TiedTable(layers.Embedding):
    def call(self, ids):
        return ops.matmul(ops.tanh(super().call(ids)), ops.transpose(self.embeddings))

    def compute_output_shape(self, shape):
        return (*shape, self.input_dim)


class GridsTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        directory = helpers.temp_dir(self)
        self.litert, self.onnx = directory / "model.tflite", directory / "model.onnx"

    def check_outputs(self, outputs, expected):
        expected = expected if isinstance(expected, dict) else {"only": expected}
        for name, actual in zip(sorted(expected), outputs, strict=True):
            self.assertLess(runtimes.error(actual, expected[name]), TOLERANCE, name)

    def export_both(self, small, x):
        # Without the check, so that its fallback to floats cannot hide a wrong kernel.
        reports = [
            wb.export.save_litert(small, self.litert, check=False),
            wb.export.save_onnx(small, self.onnx, check=False),
        ]
        for path in self.litert, self.onnx:
            runtimes.assert_compressed(self, path, wb.clustering.codebooks(small))
        self.check_outputs(runtimes.run_litert(self.litert, x), small(x))
        self.check_outputs(runtimes.run_onnx(self.onnx, x).values(), small(x))
        return reports

    def test_convolutions(self):
        in_litert, in_onnx = self.export_both(on_grids(convolutions(11, 14)), normal(2, 11, 14, 32))
        everything, left_out = runtimes.litert_ops(self.litert)
        self.assertEqual((everything["CONV_2D"], everything["FULLY_CONNECTED"]), (4, 12))
        self.assertEqual(everything["DEQUANTIZE"], 3)  # Of 8 bits, with few channels.
        self.assertNoCommonElements(left_out, ["CONV_2D", "FULLY_CONNECTED", "CALL_ONCE"])
        self.assertEqual((len(in_litert.slow), len(in_onnx.slow)), (3, 16))

    def test_convolutions_of_images_of_any_size(self):
        small = on_grids(convolutions(None, None))
        report = wb.export.save_litert(small, self.litert, check=False)
        for x in normal(1, 11, 14, 32), normal(1, 12, 9, 32):
            self.check_outputs(runtimes.run_litert(self.litert, x), small(x))
        self.assertEqual(runtimes.litert_products(self.litert)["float32", "int4"], 8)
        self.assertLen(report.slow, 3)

    @parameterized.parameters((9, 12), (None, None))
    def test_wide_convolutions_are_integer_products_in_onnx(self, *size):
        image = keras.Input((*size, 192))
        stack = [
            layers.Conv2D(256, (2, 3), padding="same", name="c0_even"),
            layers.Conv2D(256, 3, (2, 1), name="c1_strided"),
            layers.Conv2D(256, (3, 2), padding="same", dilation_rate=(1, 2), name="c1_dilated"),
            layers.Conv2D(256, 3, 2, "same", name="c1_padded_by_size"),
            layers.Conv2D(256, 3, name="c2_of_8_bits"),
            layers.Conv2D(256, 3, name="c3_in_blocks"),
        ]
        small = on_grids(keras.Model(image, {layer.name: layer(image) for layer in stack}))
        report, x = wb.export.save_onnx(small, self.onnx, check=False), normal(2, 9, 12, 192)
        self.check_outputs(runtimes.run_onnx(self.onnx, x).values(), small(x))
        self.assertEqual(list(report.slow), ["c3_in_blocks/kernel"])
        self.assertEqual(runtimes.onnx_ops(self.onnx)["MatMulIntegerToFloat"], 5)

    def test_dense_and_einsum_products(self):
        reports = self.export_both(on_grids(products()), normal(3, 6, 64))
        everything, left_out = runtimes.litert_ops(self.litert)
        self.assertEqual(everything["FULLY_CONNECTED"], 19)
        self.assertNoCommonElements(left_out, ["FULLY_CONNECTED", "CALL_ONCE", "DEQUANTIZE"])
        self.assertEqual(runtimes.onnx_ops(self.onnx)["MatMulNBits"], 19)
        self.assertEqual([report.slow for report in reports], [{}, {}])

    def test_tied_embeddings_are_stored_once(self):
        ids = keras.Input((None,), dtype="int64")
        sizes = (400, 61), (400, 61), (400, 61), (400, 64)
        outputs = {
            f"y{i}": TiedTable(*size, name=f"c{i}_table")(ids) for i, size in enumerate(sizes)
        }
        model = keras.Model(ids, outputs)
        for variable in model.weights:  # With a mean and a scale for each column.
            variable.assign(variable * (1 + np.abs(normal(variable.shape[1]))) + 0.1)
        small = on_grids(model)
        self.export_both(small, np.random.default_rng(0).integers(400, size=(2, 7)))
        self.assertEqual(runtimes.litert_ops(self.litert)[0]["EMBEDDING_LOOKUP"], 4)
        self.assertEqual(runtimes.onnx_ops(self.onnx)["GatherBlockQuantized"], 4)
        once = sum(book.nbytes for book in wb.clustering.codebooks(small).values())
        self.assertLess(self.litert.stat().st_size, 1.4 * once)
        self.assertLess(self.onnx.stat().st_size, 1.3 * once)

    def test_a_large_plain_weight_is_stored_once_in_onnx(self):
        ids = keras.Input((5,), dtype="int32")
        model = keras.Model(ids, layers.Dense(3, name="c1_out")(TiedTable(1024, 64, name="t")(ids)))
        small, x = (
            wb.cluster_weights(model, 4, overrides={"t": None}),
            np.int32([[0, 5, 9, 1023, 7]]),
        )
        report = wb.export.save_onnx(small, self.onnx, check=False)
        self.assertAllClose(runtimes.run_onnx(self.onnx, x)["c1_out"], small(x), atol=1e-5)
        runtimes.assert_compressed(self, self.onnx, ["c1_out/kernel"])
        self.assertLess(report.file_bytes, 1.1 * 4 * 1024 * 64)

    def test_what_has_no_kernel_stays_right_and_small_and_is_named(self):
        stack = [layers.Conv2DTranspose(33, 3, name=f"c{i}_up") for i in range(3)]
        stack.append(layers.Conv2D(33, 3, groups=3, name="c1_groups"))
        small = on_grids(sequential((4, 4, 33), *stack))
        for report in self.export_both(small, normal(2, 4, 4, 33)):
            self.assertCountEqual(report.slow, [f"{layer.name}/kernel" for layer in stack])
            self.assertIn("c0_up/kernel", str(report))
            self.assertLess(report.file_bytes, small.count_params())


if __name__ == "__main__":
    tf.test.main()
