"""Ordinary models for which Keras writes ops that a runtime, or its converter, does not take."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers, ops

import weightbook as wb
from tests import helpers
from tests.export import runtimes
from tests.helpers import normal, sequential


def ids(*shape):
    return np.random.default_rng(0).integers(40, size=shape, dtype="int32")


def segmenter():
    image = keras.Input((None, None, 3))
    fine = layers.Conv2D(16, 3, padding="same", activation="relu")(image)
    coarse = layers.Conv2D(16, 3, padding="same", dilation_rate=2)(layers.MaxPooling2D()(fine))
    ups = [layers.UpSampling2D(interpolation=way)(coarse) for way in ("nearest", "bilinear")]
    joined = layers.Concatenate()([fine, *ups, layers.Conv2DTranspose(8, 3, 2, "same")(coarse)])
    model = keras.Model(image, ops.argmax(layers.Conv2D(5, 1)(joined), -1))
    return model, [normal(2, 12, 8, 3), normal(1, 6, 14, 3)]


def transformer():
    words = keras.Input((None,), dtype="int32")
    x = layers.Embedding(40, 96)(words)
    x = layers.LayerNormalization()(
        x + layers.MultiHeadAttention(2, 48)(x, x, use_causal_mask=True)
    )
    return keras.Model(words, layers.Dense(96, "gelu")(x)), [ids(2, 7), ids(1, 3)]


def tagger():
    both = layers.Bidirectional(layers.LSTM(16, return_sequences=True))
    stack = layers.Embedding(40, 16), both, layers.TimeDistributed(layers.Dense(8)), layers.GRU(8)
    return sequential((None,), *stack, dtype="int32"), [ids(2, 6), ids(3, 2)]


def recurrent():
    stack = layers.LSTM(32, return_sequences=True), layers.GRU(32), layers.Dense(4)
    return sequential((6, 8), *stack), normal(40, 6, 8)


def with_embedding():
    stack = layers.Embedding(40, 8), layers.Flatten(), layers.Dense(16, "gelu"), layers.Dense(3)
    return sequential((6,), *stack, dtype="int32"), ids(40, 6)


def with_bytes():
    stack = layers.Rescaling(1 / 255), layers.Conv2D(8, 3, activation="relu"), layers.UpSampling1D()
    stack = *stack[:2], layers.Reshape((-1, 8)), stack[2], layers.Flatten(), layers.Dense(3)
    return sequential((6, 6, 3), *stack, dtype="uint8"), (6 * ids(40, 6, 6, 3)).astype("uint8")


class CommonModelsTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.path = helpers.temp_dir(self) / "model"

    @parameterized.product(make=[segmenter, transformer, tagger], runtime=["litert", "onnx"])
    def test_open_sizes(self, make, runtime):
        model, batches = make()
        small = wb.compress(model, bits=8, runtime=runtime)
        report = getattr(wb.export, f"save_{runtime}")(small, self.path)
        self.assertEmpty(report.float_layers)
        keys = wb.clustering.codebooks(small)
        is_integer = make is transformer or (make, runtime) == (tagger, "litert")
        runtimes.assert_compressed(self, self.path, keys, integer=keys if is_integer else ())
        if (make, runtime) == (tagger, "onnx"):
            self.assertEqual(runtimes.onnx_ops(self.path)["Loop"], 0)
        elif make is not segmenter:
            self.assertEmpty(report.slow)
        for x in batches:
            if runtime == "onnx":
                (y,) = runtimes.run_onnx(self.path, x).values()
            else:
                (y,) = runtimes.run_litert(self.path, x)
            if make is segmenter:
                self.assertGreater(np.mean(y == small(x)), 0.95)
            else:
                self.assertLess(runtimes.error(y, small(x)), 0.03)

    @parameterized.parameters(recurrent, with_embedding, with_bytes)
    def test_micro(self, make):
        runtimes.skip_without_micro(self)
        model, x = make()
        clustered = wb.cluster_weights(model, 16)
        report = wb.export.save_litert(clustered, self.path, encoding="micro", calibration_data=x)
        self.assertEqual((report.slow, report.float_layers), ({}, []))
        runtimes.assert_compressed(self, self.path, wb.clustering.codebooks(clustered))
        self.assertLess(runtimes.error(runtimes.run_micro(self.path, x), clustered(x)), 0.06)

    def test_a_quantized_recurrent_model_in_onnx(self):
        model, x = recurrent()
        aware = wb.quantization.quantize_model(model)
        aware(x, training=True)
        wb.export.save_onnx(aware, self.path)
        self.assertContainsSubset(["LSTM", "GRU"], runtimes.onnx_ops(self.path))
        runtimes.assert_compressed(self, self.path, wb.quantization.bits(aware))
        self.assertLess(runtimes.error(*runtimes.run_onnx(self.path, x).values(), aware(x)), 0.04)

    def test_an_op_that_micro_lacks_is_refused_with_its_layer(self):
        runtimes.skip_without_micro(self)
        top = layers.Lambda(lambda x: tf.math.top_k(x, 2).values, name="best")
        clustered = wb.cluster_weights(sequential((8,), layers.Dense(8), top), 4)
        with self.assertRaisesRegex(ValueError, r"TOPK_V2.*\(in best\).*Leave that layer out"):
            wb.export.save_litert(
                clustered, self.path, encoding="micro", calibration_data=normal(9, 8)
            )


if __name__ == "__main__":
    tf.test.main()
