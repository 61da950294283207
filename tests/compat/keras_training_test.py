"""Each test fails if Keras moves a private name that `keras_training` uses."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from tests import helpers
from weightbook._compat import keras_training, tf_functions

X = helpers.normal(3, 2)


def two_outputs():
    inputs = keras.Input((2,))
    inner = helpers.sequential((2,), keras.layers.Dense(2, name="deep"))
    model = keras.Model(inputs, [inner(inputs), keras.layers.Dense(2)(inputs)])
    model.compile("sgd", ["mse", "mae"], run_eagerly=True)
    return model


@helpers.quick
class KerasTrainingTest(helpers.TestCase):
    def test_nested_overrides_are_undone_in_order_even_after_an_error(self):
        layer = keras.layers.ReLU()
        with keras_training.overriding(layer, "call", "outer"):
            with self.assertRaises(KeyError), keras_training.overriding(layer, "call", "inner"):
                raise KeyError
            self.assertEqual(layer.call, "outer")
        self.assertNotIn("call", vars(layer))

    def test_several_overrides_are_undone_if_a_later_one_fails(self):
        layer = keras.layers.ReLU()

        def overrides():
            yield keras_training.overriding(layer, "call", "first")
            self.assertEqual(layer.call, "first")
            raise KeyError

        self.assertRaises(KeyError, self.enter_context, keras_training.all_of(overrides()))
        self.assertNotIn("call", vars(layer))

    def test_added_losses_and_compiled_metrics_are_wrapped(self):
        model = helpers.sequential((2,), keras.layers.Dense(2, kernel_regularizer="l2"))
        model.compile("sgd", "mse", metrics=["mae"], run_eagerly=True)
        with (
            keras_training.wrapping_added_losses(model, lambda aggregate, x: aggregate(0 * x + 7)),
            keras_training.wrapping_metrics(model, lambda update, y, _, w: update(y, y + 3, w)),
        ):
            self.assertAllClose(model.test_on_batch(X, model(X)), [7, 3])
        self.assertEqual([x.name for x in keras_training.compiled_metrics(model)], ["mae"])
        self.assertLen(keras_training.compiled_losses(model), 1)

    def test_added_losses_are_kept(self):
        model = helpers.sequential((2,), keras.layers.ActivityRegularization(l1=1))
        model(X[:1])
        with keras_training.keeping_added_losses(model):
            model(0 * X)
        self.assertAllClose(model.losses, [abs(X[0]).sum()])

    def test_the_last_logs_are_wrapped(self):
        model = two_outputs()
        with keras_training.wrapping_last_logs(model, lambda method, logs: {"loss": 42.0}):
            self.assertEqual(model.fit(X, [X, X], verbose=0).history, {"loss": [42.0]})

    def test_a_layer_knows_whether_keras_runs_the_step(self):
        seen = []

        class Asking(keras.layers.Identity):
            def call(self, x):
                seen.append(keras_training.is_in_keras_step(self))
                return x

        for eager in False, True:
            model = helpers.sequential((2,), Asking())
            model.compile("sgd", "mse", run_eagerly=eager)
            seen.clear()
            model(X)
            tf.function(model)(X)
            model.test_on_batch(X, X)
            self.assertEqual(seen, [False, False, True])

    def test_the_strategy_is_overridden(self):
        model = two_outputs()
        with keras_training.overriding_strategy(model, "another"):
            self.assertEqual(model.distribute_strategy, "another")

    def test_the_length_of_a_distributed_data_set_is_overridden(self):
        strategy = tf.distribute.OneDeviceStrategy("CPU:0")
        data = strategy.distribute_datasets_from_function(lambda _: tf.data.Dataset.range(2))
        with keras_training.overriding_length(data, 5):
            self.assertEqual(data.cardinality, 5)
        self.assertEqual(data.cardinality, 2)

    def test_each_loop_tells_its_number_of_batches(self):
        model, lengths = two_outputs(), []
        with keras_training.starting_loops(model, lengths.append):
            model.fit(X, [X, X], batch_size=2, validation_data=(X[:1], [X[:1]] * 2), verbose=0)
            model.train_on_batch(X, [X, X])
        self.assertEqual(lengths, [2, 1])

    def test_a_gpu_no_longer_turns_xla_on(self):
        class Model(keras.Sequential):
            pass

        gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
        model = Model([keras.layers.ReLU()])
        with mock.patch.object(tf.config, "list_physical_devices", return_value=[gpu]):
            model.compile()
            self.assertTrue(model.jit_compile)
            keras_training.never_jit_by_default(Model)
            model.compile()
        self.assertFalse(model.jit_compile)

    def test_building_from_the_spec_reads_no_batch(self):
        model, passes = two_outputs(), []

        def batches():
            passes.append(None)
            yield X, (X, X)

        spec = tf.TensorSpec([None, 2])
        dataset = tf.data.Dataset.from_generator(batches, output_signature=(spec, (spec, spec)))
        # Keras builds ahead of the first step only if the model has a strategy.
        with (
            keras_training.overriding_strategy(model, tf.distribute.get_strategy()),
            keras_training.starting_loops(model, lambda batches: None),
        ):
            model.evaluate(dataset, verbose=0)
        self.assertTrue(model.optimizer.built)
        self.assertLen(passes, 1)

    def test_the_compiled_losses_are_wrapped_and_their_metrics_found(self):
        model = two_outputs()
        self.assertNotEqual(model.compute_loss(X, [X, X], model(X)), 42)
        with keras_training.wrapping_losses(model, lambda *_: 21.0):
            self.assertEqual(model.compute_loss(X, [X, X], model(X)), 42)
        self.assertNotEqual(model.compute_loss(X, [X, X], model(X)), 42)
        self.assertLen(keras_training.output_loss_metrics(model), 2)

    def test_each_of_a_models_optimizers_is_found_once(self):
        model = two_outputs()
        model.others = [keras.optimizers.Adam(), model.optimizer]
        self.assertCountEqual(keras_training.optimizers_of(model), model.others)

    def test_layers_are_found_in_nested_models(self):
        self.assertIn("deep", [layer.name for layer in keras_training.layers_in(two_outputs())])

    def test_a_mask_is_read_and_set_where_layers_look_for_it(self):
        masked, copy = keras.layers.Masking()(np.float32([[[0], [1]]])), tf.ones([1, 2, 1])
        keras_training.set_mask(copy, keras_training.mask_of(masked))
        self.assertAllEqual(keras_training.mask_of(keras.layers.Dense(1)(copy)), [[False, True]])

    def test_keras_own_steps_are_known_by_their_graphs(self):
        def note(x):
            found.extend(map(keras_training.is_own_step, tf_functions.enclosing_graphs()[-1:]))
            return x

        model = helpers.sequential((1,), keras.layers.Lambda(note, (1,)), keras.layers.Dense(1))
        for steps in 1, 2:
            found, x = [], np.ones((4, 1))
            model.compile("sgd", "mse", steps_per_execution=steps)
            model.fit(x, x, verbose=0), model.evaluate(x, x, verbose=0), model.predict(x, verbose=0)
            self.assertEqual(set(found), {True})
        tf.function(model)(x)
        self.assertFalse(found[-1])


if __name__ == "__main__":
    tf.test.main()
