"""An optimizer that joins small variables gives what it gave without."""

import keras
import tensorflow as tf
from absl.testing import parameterized
from keras import layers, optimizers

import weightbook as wb
from tests import helpers
from tests.helpers import normal
from weightbook._wrappers import fused_updates

_SHAPES = (), (5,), (3, 4), (40, 40), (6, 2)


def stepped(optimizer, run):
    """The variables and the optimizer's own, after four steps. The last has a sparse gradient."""
    variables = [keras.Variable(tf.random.stateless_normal(shape, (0, 0))) for shape in _SHAPES]
    optimizer.build(variables)

    def step(seed):
        gradients = [tf.sin(seed + variable) for variable in variables]
        gradients[-1] = tf.IndexedSlices(
            gradients[-1][:2], tf.constant([4, 1]), tf.constant([6, 2])
        )
        optimizer.apply(gradients, variables)

    step = run(step)
    for seed in tf.range(4.0):
        step(seed)
    return [variable.numpy() for variable in (*variables, *optimizer.variables)]


def clustered_stack():
    return wb.cluster_weights(helpers.sequential((4,), *(layers.Dense(4) for _ in range(5))), 4)


@helpers.quick
class FusedUpdatesTest(helpers.TestCase):
    @parameterized.parameters(
        *((cls, {}) for cls in fused_updates.ELEMENTWISE),
        (optimizers.SGD, {"momentum": 0.9, "nesterov": True, "clipnorm": 0.5}),
        (optimizers.RMSprop, {"momentum": 0.5, "centered": True, "use_ema": True}),
        (optimizers.Adam, {"amsgrad": True, "gradient_accumulation_steps": 2}),
        (optimizers.Ftrl, {"l1_regularization_strength": 0.1, "beta": 0.1}),
    )
    def test_the_same_results(self, cls, options):
        plain, fused = cls(0.1, **options), cls(0.1, **options)
        fused_updates.install(fused)
        run = tf.function if "gradient_accumulation_steps" in options else lambda step: step
        self.assertAllClose(stepped(fused, run), stepped(plain, run))

    @parameterized.parameters(False, True)
    def test_compile_makes_one_update_of_fifteen(self, scaled):
        clustered, adam = clustered_stack(), optimizers.Adam()
        clustered.compile(optimizers.LossScaleOptimizer(adam) if scaled else adam, "mse")
        clustered.optimizer.build(clustered.trainable_variables)
        seen, update_step = [], optimizers.Adam.update_step
        self.addCleanup(setattr, optimizers.Adam, "update_step", update_step)
        optimizers.Adam.update_step = lambda *args: seen.append(args[2].shape) or update_step(*args)
        clustered.train_step((normal(2, 4), normal(2, 4)))
        self.assertEqual(seen, [(5 * (16 + 4 + 4),)])

    def test_a_subclass_sees_each_variable(self):
        seen = []

        class Normalized(optimizers.SGD):
            def update_step(self, gradient, variable, learning_rate):
                seen.append(variable.shape)

        clustered = clustered_stack()
        clustered.compile(Normalized(), "mse")
        clustered.train_step((normal(2, 4), normal(2, 4)))
        self.assertEqual(seen, [variable.shape for variable in clustered.trainable_variables])

    def test_a_variable_that_is_given_twice_gets_both_updates(self):
        optimizer, variable = optimizers.SGD(1.0), keras.Variable(0.0)
        optimizer.build([variable])
        fused_updates.install(optimizer)
        optimizer.apply([tf.ones([])] * 2, [variable] * 2)
        self.assertEqual(variable.numpy(), -2)


if __name__ == "__main__":
    tf.test.main()
