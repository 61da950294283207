"""This test fails if TensorFlow moves the private name that `tf_gradients` uses."""

import tensorflow as tf

from tests import helpers
from weightbook._compat import tf_gradients


@helpers.quick
class TfGradientsTest(helpers.TestCase):
    def test_a_custom_gradient_is_asked_for_the_noted_variables(self):
        trained, fixed = tf.Variable(1.0), tf.Variable(1.0, trainable=False)

        @tf.custom_gradient
        def function(x):
            tf_gradients.note_reads([trained, fixed, x])
            return x, lambda gradient, variables: (gradient, [7 * gradient] * len(variables))

        with tf.GradientTape() as tape:
            result = function(tf.ones([]))
        self.assertEqual(tape.gradient(result, [trained, fixed]), [7, None])


if __name__ == "__main__":
    tf.test.main()
