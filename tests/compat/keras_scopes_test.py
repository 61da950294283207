"""Fails when Keras stops recording what a thread is doing."""

import keras
import tensorflow as tf

from tests import helpers
from weightbook._compat import keras_scopes


@helpers.quick
class ScopesTest(helpers.TestCase):
    def test_a_build_is_owned_by_its_layer_and_by_those_around_it(self):
        seen = []

        class Inner(keras.Layer):
            def build(self, shape):
                seen.extend(keras_scopes.owners(keras.Layer))

        class Outer(keras.Layer):
            def build(self, shape):
                self.inner = Inner()
                self.inner.build(shape)

        (outer := Outer()).build((2,))
        self.assertEqual(seen, [outer.inner, outer])
        self.assertEmpty(keras_scopes.owners(keras.Layer))

    def test_building_a_model_from_its_config_is_told_from_other_calls(self):
        seen = []

        class Spy(keras.Layer):
            def call(self, x):
                seen.append(keras_scopes.is_symbolic_call())
                return x

        class Model(keras.Model):
            def __init__(self):
                super().__init__()
                self.spy = Spy()

            def call(self, x):
                return self.spy(x)

        (model := Model()).build_from_config({"input_shape": (None, 2)})
        self.assertEqual(set(seen), {True})
        seen.clear()
        model(tf.ones((1, 2)))
        helpers.sequential((2,), Spy())
        self.assertEqual(seen, [False, False])

    def test_h5_files_are_told_from_others(self):
        seen, model = [], helpers.sequential((2,), layer := keras.layers.Dense(2))
        config = layer.get_config()
        layer.get_config = lambda: seen.append(keras_scopes.is_using_h5()) or config
        for name in "model.h5", "model.keras":
            model.save(helpers.temp_dir(self) / name)
        self.assertEqual([seen[0], seen[-1]], [True, False])


if __name__ == "__main__":
    tf.test.main()
