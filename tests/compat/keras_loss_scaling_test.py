"""Fails when `LossScaleOptimizer` renames what weightbook replaces in it."""

import keras
import tensorflow as tf
from absl.testing import absltest
from keras import optimizers

from tests import helpers
from weightbook._compat import keras_loss_scaling


@helpers.quick
class LossScalingTest(helpers.TestCase):
    def test_an_optimizer_finds_its_wrapper(self):
        class Own(optimizers.LossScaleOptimizer):
            pass

        for wrapper in optimizers.LossScaleOptimizer(optimizers.SGD()), Own(optimizers.SGD()):
            self.assertEqual(keras_loss_scaling.wrappers_of(wrapper.inner_optimizer), [wrapper])
        self.assertEmpty(keras_loss_scaling.wrappers_of(optimizers.SGD()))

    def test_the_wrapper_unscales_accepted_variables_and_uses_the_given_check(self):
        received = []

        class Special(keras.Variable):
            @property
            def overwrite_with_gradient(self):
                raise AssertionError("The wrapper must not read this.")

        class Inner(optimizers.SGD):
            def apply(self, grads, trainable_variables=None):
                received.extend(map(float, grads))

        wrapper = optimizers.LossScaleOptimizer(Inner(), initial_scale=4.0)
        wrapper.build([keras.Variable(1.0)])
        keras_loss_scaling.accept_variables(wrapper, Special, lambda grads: grads[0] < 10)
        for gradient in 8.0, 12.0:
            wrapper.apply([tf.constant(gradient)], [Special(1.0)])
        self.assertEqual(received, [2.0])


if __name__ == "__main__":
    absltest.main()
