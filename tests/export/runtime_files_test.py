"""SavedModel and LiteRT files: their sizes, and what survives in them."""

import gc

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import weightbook as wb
from tests import helpers
from tests.conformance import models
from tests.export import runtimes
from tests.helpers import normal, sequential
from weightbook.export import save_litert, save_saved_model


def size_of(path):
    return sum(p.stat().st_size for p in [path, *path.rglob("*")] if p.is_file())


def with_trained_norms(model):
    rng = np.random.default_rng(0)
    for variable in model.weights:
        if variable.name in ("gamma", "beta", "moving_mean", "moving_variance"):
            variable.assign_add(rng.uniform(0, 0.5, variable.shape))
    return model


def pruned_cnn():
    source = sequential(
        (8, 8, 4),
        layers.Conv2D(24, 3),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Flatten(),
        layers.Dense(10),
    )
    for variable in source.weights[0], source.weights[-2]:
        variable.assign(variable * (normal(*variable.shape) > 0))
    return wb.cluster_weights(with_trained_norms(source), 4, preserve_sparsity=True)


class Words(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        first, second, third = (
            tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([word], [1]), 0)
            for word in "abc"
        )
        self.holder, self.embed = tf.Module(), layers.Embedding(4, 8)
        self.holder.table, self.nested = first, {"tables": [second, (third,)]}

    def call(self, x):
        second, (third,) = self.nested["tables"]
        return self.embed(self.holder.table[x] + 2 * second[x] + 3 * third[x])

    def compute_output_shape(self, shape):
        return (*shape, 8)


class RuntimeFilesTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        directory = helpers.temp_dir(self)
        self.litert, self.saved = directory / "model.tflite", directory / "saved"

    def check_both(self, model, x, smaller):
        save_litert(model, self.litert)
        save_saved_model(model, self.saved)
        expected, loaded = model(x), tf.saved_model.load(str(self.saved))
        self.assertGreater(np.std(expected), 0.01)
        self.assertAllClose(runtimes.run_litert(self.litert, x)[0], expected, atol=1e-4, rtol=1e-4)
        self.assertAllClose(loaded.serve(x), expected, atol=1e-4, rtol=1e-4)
        dense = 4 * wb.strip_clustering(model).count_params()
        self.assertGreaterEqual(dense / size_of(self.litert), smaller)
        self.assertGreaterEqual(dense / size_of(self.saved), smaller)

    def test_the_benchmark_mlp_is_seven_times_smaller(self):
        stack = layers.Dense(2048, "relu"), layers.Dense(2048, "relu"), layers.Dense(10)
        self.check_both(wb.cluster_weights(sequential((784,), *stack), 16), normal(3, 784), 7)

    def test_mobilenet_with_its_batch_norm_folded(self):
        source = keras.applications.MobileNetV2(
            (64, 64, 3), weights=None, classifier_activation=None
        )
        self.check_both(wb.cluster_weights(with_trained_norms(source), 16), normal(2, 64, 64, 3), 5)

    @parameterized.parameters((2, False), (7, True), (20, False), (100, False), (600, False))
    def test_indices_of_each_width_stay_packed(self, k, per_channel):
        source = sequential((3, 701), layers.Dense(999, "relu", use_bias=False))
        clustered = wb.cluster_weights(source, k, "linear", cluster_per_channel=per_channel)
        (book,) = wb.clustering.codebooks(clustered).values()
        # Room for the graph, which is less than half of one more bit for each weight.
        self.check_both(clustered, normal(2, 3, 701), 4 * 701 * 999 / (book.nbytes + 40_000))

    def test_each_kind_of_convolution_stays_packed_when_folded(self):
        stack = []
        for layer in [
            layers.Conv2D(128, 3, strides=2),
            layers.Conv2D(128, 1, strides=2),
            layers.DepthwiseConv2D(9, padding="same"),
            layers.Conv2DTranspose(128, 3),
        ]:
            stack += [layer, layers.BatchNormalization()]
        source = with_trained_norms(sequential((9, 9, 64), *stack))
        clustered = wb.cluster_weights(source, 16, overrides={layers.DepthwiseConv2D: {}})
        self.check_both(wb.strip_clustering(clustered), normal(2, 9, 9, 64), 5.5)

    def test_any_batch_size_and_many_calls(self):
        clustered, x = pruned_cnn(), normal(7, 8, 8, 4)
        with helpers.packing_everything():
            save_litert(clustered, self.litert)
        runtimes.assert_compressed(self, self.litert, wb.clustering.codebooks(clustered))
        serve = Interpreter(model_path=str(self.litert)).get_signature_runner()
        (name,) = serve.get_input_details()
        for size in 7, 1, 3:
            self.assertAllClose(
                serve(**{name: x[:size]})["output_0"], clustered(x[:size]), atol=1e-5
            )

    def test_a_recurrent_layer_takes_any_batch(self):
        clustered = wb.cluster_weights(sequential((5, 40), layers.LSTM(50), layers.Dense(3)), 4)
        save_litert(clustered, self.litert)
        serve, x = Interpreter(str(self.litert)).get_signature_runner(), normal(3, 5, 40)
        (outputs,) = serve(**dict.fromkeys(serve.get_input_details(), x)).values()
        self.assertAllClose(outputs, clustered(x), atol=1e-5)
        self.assertLess(size_of(self.litert), 4 * 90 * 200 / 3)

    @helpers.quick
    def test_saved_models_in_one_process_keep_their_own_weights(self):
        x, loaded = normal(2, 6), []
        for k in 2, 3:
            clustered = wb.cluster_weights(models.mlp(), k)
            save_saved_model(clustered, self.saved)
            runtimes.assert_saved_model_compressed(self, self.saved)
            loaded += [(tf.saved_model.load(str(self.saved)), clustered(x)) for _ in range(2)]
        del loaded[0]
        for model, expected in loaded:
            self.assertAllClose(model.serve(x), expected)
        self.assertAllClose(layers.TFSMLayer(self.saved)(x), expected)

    def test_an_endpoint_outlives_the_loaded_model(self):
        clustered, x = wb.cluster_weights(models.mlp(), 4), normal(2, 6)
        save_saved_model(clustered, self.saved)
        runtimes.assert_saved_model_compressed(self, self.saved)
        serve = tf.saved_model.load(str(self.saved)).serve
        signature = tf.saved_model.load(str(self.saved)).signatures["serving_default"]
        gc.collect()
        self.assertAllClose(serve(x), clustered(x))
        self.assertAllClose(signature(tf.constant(x))["output_0"], clustered(x))

    def test_a_large_plain_weight_and_mixed_precision(self):
        stack = layers.Dense(400, name="plain"), layers.Dense(30, dtype="mixed_bfloat16")
        clustered = wb.cluster_weights(sequential((400,), *stack), 4, overrides={"plain": None})
        save_saved_model(clustered, self.saved)
        runtimes.assert_saved_model_compressed(self, self.saved)
        loaded, x = tf.saved_model.load(str(self.saved)), normal(2, 400)
        self.assertAllClose(
            tf.cast(loaded.serve(x), "float32"), tf.cast(clustered(x), "float32"), atol=0.05
        )

    @parameterized.parameters(("dense", np.float32, 1e-5), ("int8", np.int8, 0.15))
    def test_clusters_and_zeros_survive(self, encoding, dtype, tolerance):
        clustered, x = pruned_cnn(), normal(50, 8, 8, 4)
        data = {"calibration_data": x} if encoding == "int8" else {}
        save_litert(clustered, self.litert, encoding=encoding, **data)
        self.assertAllClose(runtimes.run_litert(self.litert, x)[0], clustered(x), atol=tolerance)

        interpreter = Interpreter(model_path=str(self.litert))
        for book in wb.clustering.codebooks(clustered).values():
            source = np.moveaxis(book.dense(), -1, 0)
            tensors = interpreter.get_tensor_details()
            (index,) = (t["index"] for t in tensors if tuple(t["shape"]) == source.shape)
            stored = interpreter.get_tensor(index)
            self.assertEqual(stored.dtype, dtype)
            self.assertAllEqual(stored == 0, source == 0)
            self.assertEqual(max(np.unique(channel).size for channel in stored), 4)

    def test_int8_io_leaves_no_float_tensor(self):
        source, x = models.BY_NAME["mlp"].build()
        clustered = wb.cluster_weights(source, 4)
        save_litert(clustered, self.litert, encoding="int8", calibration_data=x, int8_io=True)
        tensors = Interpreter(model_path=str(self.litert)).get_tensor_details()
        self.assertEqual({tensor["dtype"] for tensor in tensors}, {np.int8, np.int32})

    def test_calibration_of_several_inputs(self):
        source, x = models.BY_NAME["two_heads"].build()
        clustered, x = wb.cluster_weights(source, 4), x | {"right": 0.1 * x["right"]}
        save_litert(clustered, self.litert, encoding="int8", calibration_data=x)
        keys = wb.clustering.codebooks(clustered)
        runtimes.assert_compressed(self, self.litert, keys, integer=keys)
        expected = keras.tree.flatten(clustered(x))
        self.assertAllClose(runtimes.run_litert(self.litert, x), expected, atol=0.15)

    @parameterized.parameters(
        ({"encoding": "int4"}, "encoding must be one of"),
        ({"encoding": "int8"}, "needs calibration_data"),
        ({"activations": "int4"}, "activations must be one of"),
        ({"activations": "int16"}, "needs calibration_data"),
        ({"encoding": "micro", "activations": "dynamic"}, "For LiteRT Micro, activations"),
        ({"encoding": "dense", "activations": "dynamic"}, "computes in floats"),
        ({"int8_io": True}, "applies only with encoding='int8'"),
        ({"encoding": "int8", "calibration_data": np.ones((4, 5))}, "must be a batch for each"),
        ({"encoding": "int8", "calibration_data": np.full((4, 6), np.nan)}, "holds NaN"),
        ({"input_signature": [(None, 6)]}, "must hold tf.TensorSpec"),
    )
    def test_bad_arguments(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            save_litert(wb.cluster_weights(models.mlp(), 4), self.litert, **options)

    def test_lookup_tables_inside_lists_dicts_and_modules(self):
        clustered, x = (
            wb.cluster_weights(sequential((), Words(), dtype="string"), 4),
            ["b", "z", "c"],
        )
        save_saved_model(clustered, self.saved)
        runtimes.assert_saved_model_compressed(self, self.saved)
        self.assertAllClose(
            tf.saved_model.load(str(self.saved)).serve(x), clustered(tf.constant(x))
        )

    def test_the_stock_converter_takes_a_packed_saved_model(self):
        clustered, x = pruned_cnn(), normal(3, 8, 8, 4)
        save_saved_model(clustered, self.saved)
        runtimes.assert_saved_model_compressed(self, self.saved)
        converter = tf.lite.TFLiteConverter.from_saved_model(str(self.saved), ["serving_default"])
        self.litert.write_bytes(converter.convert())
        self.assertAllClose(runtimes.run_litert(self.litert, x)[0], clustered(x), atol=1e-5)

    def test_keras_own_litert_export_keeps_an_activation_after_a_zero_bias(self):
        stack = layers.Flatten(), layers.Dense(32, "relu"), layers.Dense(4)
        clustered, x = wb.cluster_weights(sequential((8, 9), *stack), 16), normal(3, 8, 9)
        clustered.export(str(self.litert), format="litert", verbose=False)
        self.assertAllClose(runtimes.run_litert(self.litert, x)[0], clustered(x), atol=1e-5)


if __name__ == "__main__":
    tf.test.main()
