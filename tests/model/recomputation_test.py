"""A function that runs again in the backward pass sees the weights that it saw at first."""

import keras
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.helpers import normal


class Block(layers.Layer):
    """Reaches weights in each way from inside `wrap`: by a call, directly, and by rows."""

    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.dense, self.table = wrap, layers.Dense(6, "tanh"), layers.Embedding(9, 6)

    def build(self, shape):
        self.kernel = self.add_weight((6, 6), name="kernel")
        self.dense.build(shape)
        self.table.build()

    def call(self, x):
        return self.wrap(lambda x: self.dense(x @ self.kernel) + self.table(tf.constant([3])))(x)


def gradients(wrap, mode):
    keras.utils.set_random_seed(0)
    source = helpers.sequential((6,), layers.Dense(6), Block(wrap), layers.Dense(2))
    clustered, x = wb.cluster_weights(source, 3), tf.constant(normal(8, 6))
    forward = tf.function(clustered) if mode == "traced_forward" else clustered

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(forward(x, training=True) ** 2)
        return list(map(tf.convert_to_tensor, tape.gradient(loss, clustered.trainable_weights)))

    return tf.function(step)() if mode == "traced_step" else step()


class RecomputationTest(helpers.TestCase):
    @parameterized.product(
        wrap=[tf.recompute_grad, keras.remat], mode=["eager", "traced_step", "traced_forward"]
    )
    def test_the_gradients_are_those_without_it(self, wrap, mode):
        self.assertAllClose(gradients(wrap, mode), gradients(lambda f: f, "eager"), atol=1e-5)

    @helpers.quick
    def test_the_latent_values_are_back_afterwards(self):
        block = wb.cluster_weights(Block(tf.recompute_grad), 3)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(block(tf.constant(normal(8, 6)), training=True))
        self.assertFalse(any(g is None for g in tape.gradient(loss, block.trainable_weights)))
        self.assertLen(set(block.layer.kernel.numpy().flat), 36)
        self.assertIsNone(tf.compat.v1.get_variable_scope().regularizer)


if __name__ == "__main__":
    tf.test.main()
