"""Each test fails if Keras moves a private name that `keras_optimizers` uses."""

from unittest import mock

import keras
import tensorflow as tf

from tests import helpers
from weightbook._compat import keras_optimizers, keras_scopes


@helpers.quick
class KerasOptimizersTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.variable, self.optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)

        def sum_of_three_replicas(context, op, gradients):
            return [3 * gradient for gradient in gradients]

        context = type(tf.distribute.get_replica_context())
        self.enter_context(mock.patch.object(context, "all_reduce", sum_of_three_replicas))

    def test_apply_sums_except_without_reduction(self):
        with keras_optimizers.without_reduction(self.optimizer):
            self.optimizer.apply([tf.ones([])], [self.variable])
        self.assertEqual(self.variable.numpy(), -1)
        self.optimizer.apply([tf.ones([])], [self.variable])
        self.assertEqual(self.variable.numpy(), -4)

    def test_reduced_sums_except_without_reduction(self):
        pairs = [(tf.ones([]), self.variable)]
        self.assertEqual(keras_optimizers.reduced(self.optimizer, pairs)[0][0], 3)
        with keras_optimizers.without_reduction(self.optimizer):
            self.assertEqual(keras_optimizers.reduced(self.optimizer, pairs)[0][0], 1)

    def test_set_updates_replaces_the_loop_over_the_variables(self):
        seen, variables = [], [keras.Variable(0.0), self.variable]
        self.optimizer.build(variables)
        keras_optimizers.set_updates(self.optimizer, lambda _, pairs, rate: seen.extend(pairs))
        self.optimizer.apply([tf.ones([])], variables[1:])
        ((gradient, variable),) = seen
        self.assertEqual((gradient, self.variable.numpy()), (3, 0))
        self.assertEqual(keras_optimizers.position_of(self.optimizer, variable), 1)

    def test_a_constraint_sees_the_running_optimizer_and_whether_it_updates(self):
        optimizer, seen = keras.optimizers.SGD(gradient_accumulation_steps=2), []

        class Spy(keras.constraints.Constraint):
            def __call__(self, value):
                (running,) = keras_scopes.owners(keras.Optimizer)
                seen.append(bool(keras_optimizers.is_updating(running)))
                return value

        self.variable.constraint = Spy()
        for _ in range(4):
            optimizer.apply([tf.ones([])], [self.variable])
        self.assertEqual(seen, [False, True, False, True])
        self.assertEmpty(keras_scopes.owners(keras.Optimizer))

    def test_built_with_gives_the_variables_of_build(self):
        self.optimizer.build([self.variable])
        (found,) = keras_optimizers.built_with(self.optimizer)
        self.assertIs(found, self.variable)


if __name__ == "__main__":
    tf.test.main()
