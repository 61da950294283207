"""Each test fails if TensorFlow moves a private name that `tf_distribute` uses."""

import keras
import tensorflow as tf

from tests import helpers
from weightbook._compat import keras_optimizers, tf_distribute


class TfDistributeTest(helpers.TestCase):
    def test_an_accumulating_optimizer_updates_in_a_replicas_graph(self):
        strategy = tf.distribute.MirroredStrategy(["CPU:0"])
        with strategy.scope():
            weight = keras.Variable(1.0)
            optimizer = keras.optimizers.SGD(0.5, gradient_accumulation_steps=2)
            optimizer.build([weight])

        def on_own_copy(update, *arguments):
            with tf_distribute.updating_own_copy(strategy):
                update(*arguments)

        step = tf.function(lambda x: strategy.run(lambda: optimizer.apply([x], [weight])))
        with (
            keras_optimizers.without_reduction(optimizer),
            keras_optimizers.wrapping_accumulation(optimizer, on_own_copy),
        ):
            for gradient in 1.0, 5.0:
                step(tf.constant(gradient))
        self.assertEqual(weight.numpy(), -0.5)

    def test_a_distributed_data_set_has_a_source_unless_a_function_made_it(self):
        strategy, rows = tf.distribute.OneDeviceStrategy("CPU:0"), tf.data.Dataset.range(2).batch(2)
        source = tf_distribute.source_of(strategy.experimental_distribute_dataset(rows))
        self.assertAllEqual(list(source), [[0, 1]])
        own = strategy.distribute_datasets_from_function(lambda _: rows)
        self.assertIsNone(tf_distribute.source_of(own))

    def test_results_are_replaced_in_the_current_graph_alone(self):
        def replace(result):
            return tf.abs(result) if result.op.type == "Neg" else result

        inner = tf.function(tf.negative, autograph=False)

        @tf.function(autograph=False)
        def outer(x):
            with tf_distribute.replacing_results(replace):
                inside = [-x, inner(x)]
                with tf.init_scope():
                    self.assertEqual(-tf.constant(1.0), -1)
            return [*inside, -x]

        self.assertAllEqual(outer(tf.constant(2.0)), [2, -2, -2])


if __name__ == "__main__":
    tf.test.main()
