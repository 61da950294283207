"""Finding the uses of a weight in a graph, against TensorFlow's own gradient."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers, ops

from tests import helpers
from tests.conformance import models
from weightbook import _model
from weightbook.compression import _running
from weightbook.compression._measure import gradients, uses


class Custom(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.kernel = function, self.add_weight(shape=(4, 5), name="kernel")

    def call(self, x):
        return self.function(x, self.kernel)


@helpers.quick
class UsesTest(helpers.TestCase):
    def summed(self, model, x):
        """How many uses the first weight has, their outer products, and its true gradient."""
        model(x := tf.constant(x))
        weight = _model.weights(model)[0]
        axis, counts = weight.channel_axes, []
        channels, _ = gradients.matrix_shape(weight)
        runner = _running.Runner(model, [x], holds_out=False)

        @tf.function(autograph=False)
        def run(x):
            tensor = tf.identity(weight.variable.value)
            (y,) = runner.outputs(x, {weight: tensor})
            found = uses.uses_of(tensor, axis) or []
            counts.append(len(found))
            whole, *parts = tf.gradients(tf.sin(y), [tensor, *(use.output for use in found)])
            total = 0.0
            for use, gradient in zip(found, parts, strict=True):
                left, right, *_ = use.factors(gradient, 10**6, tf.constant(0))
                left = tf.one_hot(left, channels) if left.dtype.is_integer else left
                total += tf.matmul(left, right, transpose_a=True)
            return total, tf.convert_to_tensor(whole)

        total, whole = run(x)
        return counts[0], total, np.moveaxis(whole, axis, range(len(axis))).reshape(channels, -1)

    @parameterized.named_parameters(
        ("dense", lambda: layers.Dense(3), (5, 4)),
        ("one_output", lambda: layers.Dense(1), (4,)),
        ("heads", lambda: layers.EinsumDense("abc,cde->abde", (5, 2, 3)), (5, 4)),
        ("from_heads", lambda: layers.EinsumDense("abcd,dce->abe", (5, 3)), (5, 2, 4)),
        ("ellipsis", lambda: layers.EinsumDense("...c,dc->...d", 3), (5, 4)),
        ("conv1d", lambda: layers.Conv1D(3, 2, padding="causal", dilation_rate=2), (7, 2)),
        ("conv2d", lambda: layers.Conv2D(3, (2, 3), strides=2, padding="same"), (7, 6, 2)),
        ("conv3d", lambda: layers.Conv3D(3, 2), (3, 4, 3, 2)),
        ("on_the_left", lambda: Custom(lambda x, w: tf.matmul(w, x, True)), (4, 3)),
        ("backwards", lambda: Custom(lambda x, w: x @ ops.transpose(w)), (5,)),
        ("tensordot", lambda: Custom(lambda x, w: tf.tensordot(x, w, 1)), (3, 4)),
    )
    def test_the_factors_multiply_to_the_gradient(self, layer, shape):
        count, total, whole = self.summed(layer(), helpers.normal(6, *shape))
        self.assertEqual(count, 1)
        self.assertAllClose(total, whole, atol=1e-4)

    def test_a_tied_table_is_seen_in_both_roles(self):
        count, total, whole = self.summed(*models.BY_NAME["tied"].build())
        self.assertEqual(count, 2)
        self.assertAllClose(total, whole, atol=1e-4)

    def test_a_weight_with_any_other_use_is_not_understood(self):
        layer = Custom(lambda x, w: x @ w + x @ tf.square(w))
        self.assertEqual(self.summed(layer, helpers.normal(6, 4))[0], 0)


if __name__ == "__main__":
    tf.test.main()
