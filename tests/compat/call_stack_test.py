"""Fails when Keras renames the functions that weightbook looks for on the call stack."""

import keras
import tensorflow as tf
from absl.testing import absltest

from tests import helpers
from weightbook._compat import call_stack


class Spy(keras.Model):
    """Records, for each call, whether Keras made up the types of its inputs."""

    def __init__(self):
        super().__init__()
        self.dense, seen = keras.layers.Dense(1), []
        self.seen = lambda: seen

    def call(self, x):
        self.seen().append(call_stack.keras_is_guessing_input_types())
        return self.dense(x)


@helpers.quick
class CallStackTest(helpers.TestCase):
    def test_callers_lists_the_running_layers_from_the_innermost_out(self):
        callers = []

        def look(x):
            callers.extend(call_stack.callers(keras.Layer))
            return x

        inner = keras.layers.Lambda(look, output_shape=(1,))
        outer = helpers.sequential((1,), inner)
        self.assertEmpty(list(call_stack.callers(keras.Layer)))
        outer(tf.ones([1, 1]))
        self.assertIs(callers[0], inner)
        self.assertIs(callers[-1], outer)

    def test_keras_guesses_types_when_it_builds_from_a_config(self):
        model = Spy()
        model.build_from_config({"input_shape": (None, 2)})
        self.assertEqual(set(model.seen()), {True})

    def test_keras_guesses_types_for_a_default_signature_and_not_for_a_call(self):
        model = Spy()
        model(tf.ones([1, 2]))
        self.assertEqual(set(model.seen()), {False})
        tf.saved_model.save(model, helpers.temp_dir(self))
        self.assertIn(True, model.seen())


if __name__ == "__main__":
    absltest.main()
