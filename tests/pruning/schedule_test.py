"""The schedule follows the optimizer's steps, however the model is trained and saved."""

import inspect

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.helpers import normal, sequential
from weightbook.pruning import ConstantSparsity, PolynomialDecay, prune_low_magnitude

X, Y = normal(8, 10), normal(8, 10, seed=1)


@keras.saving.register_keras_serializable("tests")
class Percent(wb.pruning.PruningSchedule):
    """Before the nth step it prunes n%, so that the zeros of 100 values count the steps."""

    def __call__(self, step):
        return True, tf.cast(step, tf.float32) / 100

    def get_config(self):
        return {}


def counting():
    return prune_low_magnitude(sequential((10,), layers.Dense(10, name="d")), Percent())


def zeros(model):
    return round(100 * wb.pruning.sparsity(model)["d/kernel"])


class StepsTest(helpers.TestCase):
    @parameterized.parameters(
        {"jit_compile": False},
        {"jit_compile": True},
        {"run_eagerly": True},
        {"steps_per_execution": 2},
    )
    def test_fit_needs_no_callback(self, **options):
        model = counting()
        model.compile("adam", "mse", **options)
        model.fit(X, Y, batch_size=2, epochs=2, validation_data=(X, Y), verbose=0)
        self.assertEqual(zeros(model), 8)

    @parameterized.parameters(lambda f: f, tf.function)
    @helpers.quick
    def test_a_custom_loop_with_two_calls_a_step(self, decorate):
        model, optimizer = counting(), keras.optimizers.SGD()

        @decorate
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(X, training=True) * model(Y, training=True))
            variables = model.trainable_variables
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

        for _ in range(5):
            step()
        self.assertEqual(zeros(model), 5)

    def test_accumulating_and_overflowing_are_no_steps(self):
        model = counting()
        model.compile(keras.optimizers.SGD(gradient_accumulation_steps=4), "mse")
        model.fit(X, Y, batch_size=1, epochs=2, verbose=0)
        self.assertEqual(zeros(model), 4)
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "mse")
        for y in Y, Y * np.inf, Y * np.inf, Y:
            model.train_on_batch(X, y)
        self.assertEqual(zeros(model), 6)

    def test_it_resumes_from_each_kind_of_file(self):
        model, folder = counting(), helpers.temp_dir(self)
        helpers.train(model, X, steps=3)
        model.save_weights(folder / "m.weights.h5")
        prefix = tf.train.Checkpoint(model).save(folder / "m")
        restored = [self.reloaded(model), counting(), counting(), wb.cluster_weights(model, 64)]
        restored[1].load_weights(folder / "m.weights.h5")
        tf.train.Checkpoint(restored[2]).restore(prefix).expect_partial()
        for each in restored:
            helpers.train(each, X, steps=2)
            self.assertEqual(zeros(each), 5)

    @helpers.quick
    def test_earlier_zeros_stay_when_the_schedule_starts_lower(self):
        first = prune_low_magnitude(sequential((10,), layers.Dense(10, name="d")))
        first(X, training=True)
        stripped = wb.pruning.strip_pruning(first)
        second = prune_low_magnitude(stripped, Percent())
        helpers.train(second, X, optimizer=keras.optimizers.Lamb(0.1))
        kernel = wb.pruning.strip_pruning(second).weights[0].numpy()
        self.assertAllEqual(kernel == 0, stripped.weights[0].numpy() == 0)
        self.assertNotAllClose(kernel, stripped.weights[0])

    def test_the_callback_takes_tfmots_keywords_and_those_of_keras(self):
        hook = inspect.signature(wb.pruning.UpdatePruningStep().on_epoch_end)
        for keyword in "batch", "epoch":
            self.assertEqual(hook.bind(**{keyword: -1}).arguments, {keyword: -1})

    def test_stripping_before_any_pruning_warns(self):
        with self.assertWarnsRegex(UserWarning, "has been pruned yet"):
            wb.pruning.strip_pruning(counting())


@helpers.quick
class SchedulesTest(helpers.TestCase):
    def test_the_last_step_prunes_even_out_of_turn(self):
        schedule = PolynomialDecay(0.1, 0.5, 2, np.ceil(8.5), power=1, frequency=3)
        found = {step: float(schedule(step)[1]) for step in range(20) if schedule(step)[0]}
        self.assertAllClose(found, {2: 0.1, 5: 0.1 + 0.4 * 3 / 7, 8: 0.1 + 0.4 * 6 / 7, 9: 0.5})

    @parameterized.parameters(
        (lambda: ConstantSparsity(1.0, 0), "target_sparsity must be at least 0 and below 1"),
        (lambda: ConstantSparsity(0.5, 10, 5), "end_step must be an integer of at least 10"),
        (lambda: ConstantSparsity(0.5, 0, frequency=0), "frequency"),
        (lambda: PolynomialDecay(0, 0.5, 0, -1), "end_step"),
        (lambda: PolynomialDecay(0.6, 0.5, 0, 10), "stays zero"),
    )
    def test_bad_arguments(self, make, message):
        with self.assertRaisesRegex(ValueError, message):
            make()

    @helpers.quick
    def test_a_loop_without_a_keras_optimizer_reports_its_steps(self):
        schedule, x = wb.pruning.ConstantSparsity(0.5, begin_step=3), helpers.normal(4, 6)
        pruned = wb.pruning.prune_low_magnitude(
            helpers.sequential((6,), keras.layers.Dense(4)), schedule
        )

        @tf.function
        def step():
            pruned(x, training=True)
            for _ in range(2):  # They count as one.
                wb.pruning.step(pruned)

        shares = [step() or max(wb.pruning.sparsity(pruned).values()) for _ in range(3)]
        self.assertEqual(shares, [0, 0, 0.5])
        with self.assertRaisesRegex(ValueError, "not pruned"):
            wb.pruning.step(wb.pruning.strip_pruning(pruned))


if __name__ == "__main__":
    tf.test.main()
