"""A pruned model's LiteRT file leaves out the zeros, and skips them where that is faster."""

import warnings

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from keras import layers

import weightbook as wb
from tests import helpers
from tests.export import runtimes
from tests.helpers import normal
from weightbook.export._targets import LITERT


def pruned(model, share, block=(1, 1)):
    schedule = wb.pruning.ConstantSparsity(share, 0)
    model = wb.pruning.prune_low_magnitude(model, schedule, block_size=block)
    model(np.zeros((1, *model.input_shape[1:])), training=True)
    return model


def mlp(share, block=(1, 1), shape=(512,), batch_size=None):
    """The first layer's inputs may be negative, and the second has no bias."""
    x = keras.Input(shape, batch_size, name="x")
    first = layers.Dense(256, "relu", bias_initializer="random_normal", name="first")
    return pruned(keras.Model(x, layers.Dense(256, use_bias=False)(first(x))), share, block)


class SparseKernelsTest(helpers.TestCase):
    def export(self, model, x=None, limit=1e-5, **options):
        """Gives the states of the kernels, once the file is known to be right."""
        self.path = str(helpers.temp_dir(self) / "model.tflite")
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*no smaller")
            self.report = wb.export.save_litert(model, self.path, check=False, **options)
        x = normal(model.input_shape[0] or 9, *model.input_shape[1:]) if x is None else x
        for kernels in OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES:
            serve = Interpreter(
                self.path, experimental_op_resolver_type=kernels
            ).get_signature_runner()
            for batch in (x,) if model.input_shape[0] else (x[:1], x, x[:2]):
                (actual,) = serve(x=batch).values()
                self.assertLess(runtimes.error(actual, model(batch)), limit)
        return {each.state for each in self.report.weights.values()} - {"constant"}

    @helpers.quick
    def test_blocks_get_the_kernel_and_the_size_of_the_stock_converters_file(self):
        model = mlp(0.9, (4, 1))
        self.assertEqual(self.export(model), {"sparse"})
        self.assertEqual(runtimes.litert_ops(self.path)[0], {"FULLY_CONNECTED": 2})
        converter = tf.lite.TFLiteConverter.from_keras_model(wb.pruning.strip_pruning(model))
        converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
        self.assertLessEqual(self.report.file_bytes, len(converter.convert()))
        listed = sum(row.bytes for row in LITERT.describe(self.path)[0])
        self.assertBetween(self.report.file_bytes - listed, 0, 4000)

    @parameterized.parameters(
        (0.99, (1, 1), (512,), None, "sparse"),
        (0.9, (1, 1), (512,), None, "decoded"),
        (0.8, (4, 1), (512,), 1, "sparse"),
        (0.8, (4, 1), (512,), 64, "decoded"),
        (0.97, (4, 1), (5, 512), None, "sparse"),
        (0.9, (4, 1), (510,), 1, None),
        (0.1, (1, 1), (512,), 1, "float"),
    )
    def test_the_zeros_and_the_batch_decide(self, share, block, shape, batch_size, state):
        states = self.export(mlp(share, block, shape, batch_size))
        self.assertEqual(states, {state} if state else {"sparse", "decoded"})
        if state != "sparse":
            self.assertNotIn("DENSIFY", runtimes.litert_ops(self.path)[1])
        self.assertLess(self.report.file_bytes, 256 * 768 * min(6 * (1.03 - share), 4.1))

    def test_convolutions_and_a_table_stay_in_xnnpack_and_take_few_bytes(self):
        ids = keras.Input((6, 6), dtype="int32", name="x")
        y = layers.Conv2D(128, 3, activation="relu")(layers.Embedding(300, 32)(ids))
        y = layers.Conv2D(128, 1, activation="relu", name="point")(layers.BatchNormalization()(y))
        model = keras.Model(ids, layers.Conv2DTranspose(8, 3)(y))
        model = wb.compress(model, sparsity=0.8, overrides={"point": {"sparsity": 0.997}})
        self.export(model, np.random.default_rng(0).integers(300, size=(9, 6, 6), dtype="int32"))
        self.assertEqual(self.report.weights["point/kernel"].state, "sparse")
        ops, left = runtimes.litert_ops(self.path)
        self.assertGreaterEqual(ops["DENSIFY"], 2)
        self.assertNotIn("CONV_2D", left)
        self.assertLess(self.report.file_bytes, 1.5 * model.count_params())
        wb.export.save_litert(model, self.path, encoding="dense", check=False)
        self.assertContainsSubset(
            set(left) - {"DENSIFY", "FULLY_CONNECTED"}, runtimes.litert_ops(self.path)[1]
        )

    def test_clusters_are_decoded_in_each_call_only_if_that_saves_much(self):
        for share, is_slow in (0.9, False), (0.5, True):
            self.export(wb.cluster_weights(mlp(share), 16))
            self.assertEqual("READ_VARIABLE" in runtimes.litert_ops(self.path)[0], is_slow)
            self.assertLess(self.report.file_bytes, 256 * 768)

    def test_integers_get_their_kernel_in_blocks_of_16(self):
        small = wb.compress(mlp(0.9, (16, 1)), bits=8, runtime="litert")
        self.assertEqual(self.export(small, limit=0.02), {"sparse"})
        self.assertLess(self.report.file_bytes, 256 * 768 / 5)
        options = {"encoding": "int8", "activations": "dynamic"}
        self.assertEqual(self.export(mlp(0.9, (16, 1)), limit=0.02, **options), {"sparse"})
        small = wb.compress(mlp(0.9, (4, 1)), bits=8, runtime="litert")
        self.assertEqual(self.export(small, limit=0.02), {"integer"})

    def test_a_kernel_of_zeros_alone_and_the_dense_encoding(self):
        model = wb.pruning.strip_pruning(mlp(0.9, (16, 1)))
        self.assertEqual(self.export(model, encoding="dense"), {"float"})
        first = model.get_layer("first")
        first.kernel.assign(0 * first.kernel)
        self.export(model, limit=0.02, encoding="int8", activations="dynamic")


if __name__ == "__main__":
    tf.test.main()
