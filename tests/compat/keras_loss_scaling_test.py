"""Fails when `LossScaleOptimizer` renames what weightbook replaces in it."""

import keras
import tensorflow as tf
from absl.testing import absltest
from keras import optimizers

from tests import helpers
from weightbook._compat import keras_loss_scaling


@helpers.quick
class LossScalingTest(helpers.TestCase):
    def test_an_optimizer_finds_its_wrapper_only_while_that_builds_it(self):
        found = []

        class Inner(optimizers.SGD):
            def build(self, variables):
                found.append(keras_loss_scaling.wrapper_that_is_building(self))
                super().build(variables)

        wrapper = optimizers.LossScaleOptimizer(Inner())
        for optimizer in wrapper, Inner():
            optimizer.build([keras.Variable(1.0)])
        self.assertEqual(found, [wrapper, None])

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
