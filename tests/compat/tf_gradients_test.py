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

    def test_a_registered_gradient_serves_tapes_and_functions(self):
        tf.RegisterGradient("TestsSecond")(lambda op, gradient, *_: [None, gradient * op.inputs[0]])

        def first(x):
            return tf_gradients.first_with_gradient([tf.constant(3.0), x], "TestsSecond")

        def gradient(function):
            with tf.GradientTape() as tape:
                tape.watch(x := tf.constant(1.0))
                y = 2 * function(x)
            return y, tape.gradient(y, x)

        for found in gradient(first), gradient(tf.function(first)), tf.function(gradient)(first):
            self.assertAllEqual(found, [6, 6])


if __name__ == "__main__":
    tf.test.main()
