"""`compress`: its goals, its data and its errors."""

import re

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.compression import subjects
from tests.conformance import models
from weightbook.clustering import codebooks
from weightbook.compression import Choice, _objective, plan_of

X, UNSEEN = subjects.correlated(128), subjects.correlated(500, seed=1)


class GoalsTest(helpers.TestCase):
    def packed(self, model):
        path = helpers.temp_dir(self) / "model.safetensors"
        wb.export.save_packed(model, path)
        return path.read_bytes()

    @helpers.quick
    def test_each_step_lowers_the_error_on_new_inputs(self):
        model, x = subjects.mlp(), subjects.correlated(1024)
        model.weights[1].assign(helpers.normal(96) / 4)
        before = model.get_weights()
        stages = [
            wb.cluster_weights(model, 4),
            wb.compress(model, bits=2, calibration_data=x, tuning_steps=0),
            wb.compress(model, bits=2, calibration_data=x),
        ]
        plain, compensated, tuned = (subjects.error(model, each, UNSEEN) for each in stages)
        self.assertLess(compensated, plain / 2)
        self.assertLess(tuned, compensated * 0.95)
        self.assertEqual([book.bits for book in codebooks(stages[2]).values()], [2, 2])
        self.assertAllClose(model.get_weights(), before, 0, 0)

    def test_without_data_channels_get_their_scales(self):
        model = helpers.sequential((200,), layers.Dense(96, name="hidden"))
        kernel = model.weights[0]
        kernel.assign(kernel * np.exp(helpers.normal(96)))
        plain, ours = wb.cluster_weights(model, 8), wb.compress(model, bits=3)
        errors = [
            np.abs(codebooks(m)["hidden/kernel"].dense() - kernel).mean() for m in (plain, ours)
        ]
        self.assertLess(errors[1], errors[0] / 2)

    def test_short_channels_do_not_get_codebooks_as_large_as_themselves(self):
        (book,) = codebooks(
            wb.compress(helpers.sequential((16,), layers.Dense(99)), bits=4)
        ).values()
        self.assertLess(8 * book.nbytes / (16 * 99), 6)

    @helpers.quick
    def test_target_bytes_is_met_and_its_plan_gives_the_same_file(self):
        model, options = subjects.mlp(), {"calibration_data": X, "tuning_steps": 5}
        first = wb.compress(model, target_bytes=5500, **options)
        data = self.packed(first)
        self.assertBetween(len(data), 5000, 5500)
        plan_of(first).save(path := helpers.temp_dir(self) / "plan.json")
        self.assertEqual(self.packed(wb.compress(model, plan=path, **options)), data)
        helpers.train(first, X)
        self.assertLessEqual(len(self.packed(first)), 5500)

    def test_no_budget_is_exceeded(self):
        rng = np.random.default_rng(0)
        for name in "a", 'é"\\\n' * 9:
            stack = [layers.Dense(int(rng.integers(2, 90)), name=f"{name}{i}") for i in range(2)]
            model = helpers.sequential((3,), layers.Embedding(300, 16), *stack, dtype="int32")
            model.weights[2].assign(
                np.arange(stack[0].units) % 2
            )  # So few values are stored as a codebook.
            with self.assertRaisesRegex(ValueError, "smallest size possible") as caught:
                wb.compress(model, target_bytes=100)
            smallest = int(re.search(r"is (\d+) bytes", str(caught.exception))[1])
            with self.assertRaisesRegex(ValueError, f"is {smallest} bytes"):
                wb.compress(model, target_bytes=smallest - 1)
            for budget in smallest, smallest + int(rng.integers(9000)), 18_000:
                size = len(self.packed(wb.compress(model, target_bytes=budget)))
                self.assertBetween(size, 0.8 * budget, budget)

    def test_bits_go_where_the_outputs_need_them(self):
        x = keras.Input((48,))
        y = layers.Dense(64, name="loud")(x) + 0.02 * layers.Dense(64, name="quiet")(x)
        clustered = wb.compress(
            keras.Model(x, y), target_bytes=6000, calibration_data=X, tuning_steps=0
        )
        plan = plan_of(clustered)
        self.assertGreaterEqual(plan["loud/kernel"].bits, plan["quiet/kernel"].bits + 3)

    def test_max_error_is_met_without_much_to_spare(self):
        model = subjects.mlp()
        clustered = wb.compress(model, max_error=0.05, calibration_data=X, tuning_steps=0)
        self.assertLessEqual(subjects.error(model, clustered, X), 0.05)
        self.assertBetween(subjects.error(model, clustered, UNSEEN), 0.03, 0.055)

    def test_an_error_limit_that_overrides_make_impossible(self):
        with self.assertRaisesRegex(ValueError, "least error possible is 0.[0-9]"):
            options = {"overrides": {"out": {"bits": 1}}, "tuning_steps": 0}
            wb.compress(subjects.mlp(), max_error=1e-4, calibration_data=X, **options)

    def test_overrides(self):
        model = subjects.mlp()
        model.weights[1].assign(helpers.normal(96))
        overrides = {"hidden": None, "out": {"bits": 5, "granularity": "channel"}}
        clustered = wb.compress(model, bits=2, calibration_data=X, overrides=overrides)
        self.assertEqual(plan_of(clustered), {"out/kernel": Choice(5, "channel")})
        self.assertAllClose(clustered.layer.get_weights()[:2], model.get_weights()[:2], 0, 0)

    def test_probabilities_that_do_not_add_up_to_one_are_not_pushed_up(self):
        model = subjects.mlp("sigmoid")
        options = {"bits": 2, "calibration_data": X, "outputs": "probabilities"}
        model.weights[3].assign(helpers.normal(10))
        untuned, tuned = (wb.compress(model, tuning_steps=n, **options) for n in (0, 100))
        wb.distill(
            model, tuned, X, outputs="probabilities", epochs=5, learning_rate=1e-3, verbose=0
        )
        self.assertLess(*(subjects.error(model, each, UNSEEN) for each in (tuned, untuned)))
        self.assertGreater(wb.compare(model, tuned, UNSEEN, outputs="probabilities").divergence, 0)

    def test_constrained_frozen_half_precision_and_zero_weights(self):
        stack = [
            layers.Dense(
                20, kernel_constraint="non_neg", kernel_initializer="ones", name="bounded"
            ),
            layers.Dense(20, dtype="mixed_bfloat16", trainable=False, name="frozen"),
            layers.Dense(20, dtype="float16", name="half"),
            layers.Dense(20, kernel_initializer="zeros", bias_initializer="ones", name="zeros"),
        ]
        x = y = keras.Input((48,))
        for layer in stack[:3]:
            y = layer(y)
        model = keras.Model(x, [y, stack[3](x)])
        stack[0].kernel.assign(np.maximum(helpers.normal(48, 20), 0))
        overrides = {"zeros": {"bits": 2.5}}
        clustered = wb.compress(model, bits=5, calibration_data=X, overrides=overrides)
        books = codebooks(clustered)
        self.assertGreaterEqual(books["bounded/kernel"].dense().min(), 0)
        self.assertFalse(books["zeros/kernel"].dense().any())
        self.assertLess(wb.compare(model, clustered, UNSEEN).error, 0.05)


class DataTest(helpers.TestCase):
    def test_batches_of_different_lengths(self):
        model, ids = models.BY_NAME["tied"].build()
        data = iter([(ids,), (ids[:, :3],)])
        unseen = np.random.default_rng(1).permutation(ids.ravel()).reshape(ids.shape)
        clustered = wb.compress(model, bits=5, calibration_data=data, tuning_steps=2)
        self.assertLess(subjects.error(model, clustered, unseen), 0.1)

    def test_the_kind_of_outputs_is_guessed(self):
        compiled = subjects.mlp()
        compiled.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        for model, x, kind in [
            (subjects.mlp(), X, "values"),
            (subjects.mlp("sigmoid"), X, "values"),
            (subjects.mlp("softmax"), X, "probabilities"),
            (compiled, X, "logits"),
            (*models.BY_NAME["tied"].build(), "logits"),
        ]:
            self.assertEqual(_objective.Objective.of(model, [model(x)], "auto").kind, kind)


@helpers.quick
class ErrorsTest(helpers.TestCase):
    @parameterized.parameters(
        ({}, "Give one of bits, .*got none"),
        ({"bits": 4, "target_bytes": 9000}, "got bits and target_bytes"),
        ({"bits": 9}, "bits must be an integer from 1 to 8"),
        ({"target_bytes": "40MB"}, "target_bytes must be a number"),
        ({"max_error": float("nan")}, "max_error must be a number"),
        ({"max_error": 0.1}, "needs calibration_data"),
        ({"bits": 4, "outputs": "scores"}, "outputs must be one of"),
        ({"bits": 4, "outputs": "probabilities", "calibration_data": X}, "Try 'logits'"),
        ({"bits": 4, "calibration_data": X[:0]}, "calibration_data is empty"),
        ({"bits": 4, "calibration_data": X[:, :5]}, "cannot run on calibration_data.*48"),
        ({"bits": 4, "calibration_data": X * np.nan}, "holds NaN"),
        ({"bits": 4, "calibration_data": "x.npy"}, "must be arrays"),
        ({"bits": 4, "calibration_data": [X, X[:5]]}, "must have one length"),
        ({"bits": 4, "overrides": {"head": None}}, "'head' matches no weight"),
        ({"bits": 4, "overrides": {"out": {"bit": 3}}}, "Did you mean bits"),
        ({"bits": 4, "overrides": {"*": None}}, "no weight to compress"),
        ({"bits": 4, "overrides": {"out/bias": {"bits": 2.5}}}, "cannot have the granularity"),
        ({"plan": {"head/kernel": None}}, "The plan has head/kernel"),
    )
    def test_bad_arguments(self, arguments, message):
        with self.assertRaisesRegex(ValueError, message):
            wb.compress(subjects.mlp(), **arguments)

    def test_a_clustered_model(self):
        with self.assertRaisesRegex(ValueError, "already clustered"):
            wb.compress(wb.cluster_weights(subjects.mlp(), 4), bits=2)

    def test_a_failure_in_place_leaves_the_model(self):
        model = subjects.mlp()
        options = {"overrides": {"out": {"bits": 2.5}}, "calibration_data": X, "in_place": True}
        with self.assertRaisesRegex(ValueError, "too few"):
            wb.compress(model, target_bytes=10, **options)
        self.assertSameBits(model, subjects.mlp())
        self.assertIs(wb.compress(model, bits=4, in_place=True).layer, model)


if __name__ == "__main__":
    tf.test.main()
