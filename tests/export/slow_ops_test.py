"""A LiteRT file does without the slow kernels for masks and broadcasts, and gives the same."""

import keras
import numpy as np
from absl.testing import absltest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from keras import layers, ops

import weightbook as wb
from tests import helpers
from tests.export import runtimes
from tests.helpers import normal


class FirstToAll(layers.Layer):
    def call(self, x):
        return ops.broadcast_to(x[:, :1], ops.shape(x))


class SlowOpsTest(helpers.TestCase):
    def ops_of(self, model, *batches):
        path = str(helpers.temp_dir(self) / "model.tflite")
        wb.export.save_litert(model, path, check=False)
        for kernels in OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES:
            interpreter = Interpreter(path, experimental_op_resolver_type=kernels)
            for x in batches:
                (actual,) = interpreter.get_signature_runner()(**x).values()
                self.assertAllClose(actual, model(x), atol=1e-5)
        return runtimes.litert_ops(path)[0]

    @helpers.quick
    def test_attention_masks_and_broadcasts(self):
        x, mask = (
            keras.Input((None, 8), name="x"),
            keras.Input((None, None), dtype="bool", name="m"),
        )
        y = layers.Concatenate()([x, FirstToAll()(x)])
        for _ in range(3):
            y = layers.MultiHeadAttention(2, 4)(y, y, attention_mask=mask)
        batches = [{"x": normal(2, n, 8), "m": normal(2, n, n) > 0} for n in (5, 3)]
        batches[0]["m"][0, 1] = False  # This token attends to nothing.
        found = self.ops_of(keras.Model({"x": x, "m": mask}, y), *batches)
        self.assertLessEqual(found["SELECT_V2"], 2)
        self.assertNotIn("BROADCAST_TO", found)

    def test_a_causal_mask_beside_padding_with_fixed_sizes(self):
        ids = keras.Input((5,), 2, "int32", name="ids")
        y = layers.Embedding(9, 8, mask_zero=True)(ids)
        for dropout in 0, 0.1:  # Keras has other code for each.
            y = layers.MultiHeadAttention(2, 4, dropout=dropout)(y, y, use_causal_mask=True)
        x = {"ids": np.int32([[1, 2, 3, 0, 0], [4, 5, 6, 7, 8]])}
        self.assertGreaterEqual(self.ops_of(keras.Model({"ids": ids}, y), x)["MINIMUM"], 2)

    def test_any_other_select_still_hides_what_is_not_finite(self):
        x = keras.Input((4,), name="x")
        y = ops.softmax(ops.where(x > 0, ops.log(x), -1.0)) + ops.where(x > 0, ops.sqrt(x), 0.0)
        model = keras.Model({"x": x}, layers.Dense(2)(y))
        self.assertNotIn("MINIMUM", self.ops_of(model, {"x": np.float32([[-1, 0, 0.1, 2]])}))


if __name__ == "__main__":
    absltest.main()
