"""Fails when a private name that we rely on moves."""

from unittest import mock

import keras
import tensorflow as tf
from keras import layers

from tests import helpers
from tests.conformance import models
from weightbook._compat import keras_layers as private
from weightbook._model import walking


@helpers.quick
class KerasLayersTest(helpers.TestCase):
    def test_batch_normalization_takes_our_moments(self):
        class Fixed(private.WithOwnMoments, layers.BatchNormalization):
            def moments(self, inputs, mask):
                return tf.constant([1.0]), tf.constant([4.0])

        self.assertAllClose(Fixed(epsilon=1e-9)(tf.constant([[7.0]]), training=True), [[3.0]])

    def test_members(self):
        norm = layers.BatchNormalization()
        model = helpers.sequential((3,), norm)
        model.tracker = keras.metrics.Mean()
        model.compile("sgd", "mse", metrics=["mae"])
        norm.trainable = False
        self.assertIs(private.sublayers(model)[1], norm)
        self.assertEmpty(private.own_variables(model))
        states = [private.is_state(norm, v) for v in private.own_variables(norm)]
        self.assertEqual(states, [False, False, True, True])
        self.assertEqual(private.own_metrics(model), [model.tracker])

    def test_the_settings_that_a_copy_takes(self):
        with self.assertWarns(UserWarning):
            layer = layers.Dense(2, input_shape=(3,))
        layer.build((None, 3))
        layer.quantize("int8")
        hidden = [name for name in private.LAYER_SETTINGS if name.startswith("_")]
        self.assertContainsSubset(hidden, vars(layer))
        self.assertContainsSubset(private.VARIABLE_SETTINGS, vars(layer.bias))

    def test_everything_that_training_leaves_behind_is_bookkeeping(self):
        model, x = models.BY_NAME["mlp"].build()
        before = set(vars(model)) | walking.base_attributes(keras.Model)
        models.compiled(model, x).fit(x, models.targets(model, x), validation_split=0.5, verbose=0)
        model.predict(x, verbose=0)
        added = set(vars(model)) - before
        self.assertIn("optimizer", added)
        self.assertEmpty([name for name in added if not private.is_bookkeeping(model, name)])
        tracked = [name for name in vars(model) if name.startswith("_self_")]
        self.assertNotEmpty(tracked)
        self.assertEmpty([name for name in tracked if not private.is_bookkeeping(model, name)])

    def test_symbolic_tensors(self):
        dense, x = layers.Dense(2), keras.Input((3,))
        _, second = dense(x), dense(x)
        self.assertEqual(tuple(private.source_of(second)), (dense, 1, 0))
        self.assertIs(private.outputs_of_call(dense, 1)[0], second)
        self.assertIs(private.inputs_of_call(dense, 1)[0], x)

    def test_a_padding_mask_goes_with_its_tensor(self):
        masked, other = layers.Masking()(tf.constant([[[0.0], [1.0]]])), tf.constant([[[8.0], [2]]])
        private.take_mask(other, masked)
        self.assertAllEqual(layers.GlobalAveragePooling1D()(other), [[2]])

    def test_graphs(self):
        seen = []

        def look():
            seen.append(private.is_control_flow(tf.compat.v1.get_default_graph()))

        original = tf.function(lambda x: x, jit_compile=True)
        clone = private.like_function(original, lambda x: (look(), tf.cond(x, look, look)))
        function = clone.get_concrete_function(tf.TensorSpec([], tf.bool))
        self.assertEqual(seen, [False, True, True])
        self.assertTrue(function.function_def.attr["_XlaMustCompile"].b)

    def test_the_outer_graph(self):
        graphs = []

        def look():
            graphs.append(tf.compat.v1.get_default_graph())

        tf.function(lambda x: (look(), tf.cond(x, look, look)))(tf.constant(True))
        self.assertIs(private.outer_graph(graphs[1]), graphs[0])

    def test_a_wrapper_takes_call_conventions_and_input_shapes(self):
        layer, wrapper = layers.Dense(2), keras.Layer()
        layer(tf.ones((1, 3)))
        private.take_input_shapes(wrapper, layer)
        self.assertEqual(wrapper.get_build_config(), {"input_shape": (1, 3)})
        lookup = layers.StringLookup(vocabulary=["a"])

        class Echo(keras.Layer):
            def call(self, x):
                return x

        with self.assertRaisesRegex(ValueError, "positional"):
            Echo()("a")
        private.take_call_conventions(echo := Echo(), lookup)
        self.assertEqual(echo("a"), "a")

    def test_a_copy_tracks_the_copies_of_the_members(self):
        source, copy = layers.Dense(2), keras.Layer()
        source.build((None, 3))
        copies = {id(v): keras.Variable(v.numpy()) for v in source.weights}
        private.take_members(copy, source, lambda member: copies[id(member)])
        self.assertEqual(list(map(id, copy.weights)), list(map(id, copies.values())))
        with self.assertRaisesRegex(ValueError, "already built"):
            copy.add_weight(shape=())

    def test_manual_autocast(self):
        class Manual(private.ManualAutocast, keras.Variable):
            pass

        class Reader(keras.Layer):
            def call(self, x):
                return variable.value + 0, variable.autocast(variable.value)

        variable = Manual([1.0])
        raw, cast = Reader(dtype="mixed_float16")(tf.ones(1))
        self.assertEqual((raw.dtype, cast.dtype), (tf.float32, tf.float16))

    def test_object_sharing(self):
        layer = layers.Dense(2)
        with private.object_sharing_scope():
            config = keras.saving.serialize_keras_object([layer, layer])
            self.assertIs(*keras.saving.deserialize_keras_object(config))

    def test_a_layer_can_be_built_inside_a_from_config(self):
        (dense := layers.Dense(2)).build((1, 3))
        config, states = keras.saving.serialize_keras_object(dense), []

        class Outer(layers.Layer):
            @classmethod
            def from_config(cls, _):
                states.append(private.deserialize_built(config).built)
                return cls()

        outer = keras.saving.serialize_keras_object(Outer())
        keras.saving.deserialize_keras_object(outer, {"Outer": Outer})
        self.assertEqual(states, [True])

    def test_dispatch(self):
        class Plain:
            pass

        private.allow_dispatch(Plain)
        handler = tf.experimental.dispatch_for_api(tf.rank, {"input": Plain})
        handler(lambda input, name=None: 7)
        self.assertEqual(tf.rank(Plain()), 7)

    def test_a_models_inputs_can_be_seen_before_they_are_cast(self):
        ids, seen = keras.Input((), dtype="int64"), []
        model = keras.Model(ids, ids + 1)
        private.before_casting_inputs(model, lambda inputs: seen.extend(inputs) or inputs)
        self.assertAllEqual(model(tf.constant([1.5])), [2])
        self.assertAllEqual(seen, [[1.5]])

    def test_each_new_graph_is_announced(self):
        functional, made = type(keras.Model(ids := keras.Input(()), ids + 1)), []
        with (
            mock.patch.object(functional, "__init__", functional.__init__),
            mock.patch.object(keras.Sequential, "_post_build", keras.Sequential._post_build),
        ):
            private.after_making_graphs(made.append)
            models = keras.Model(ids, ids + 2), helpers.sequential((2,), layers.Dense(2))
        self.assertContainsSubset(map(id, models), map(id, made))

    def test_a_running_build_reports_its_end(self):
        events = []

        class Late(keras.Layer):
            def build(self, shape):
                private.after_build(self, lambda: events.append("after"))
                events.append("during")

        Late().build((2,))
        self.assertEqual(events, ["during", "after"])


if __name__ == "__main__":
    tf.test.main()
