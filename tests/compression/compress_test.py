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
from weightbook._model import data
from weightbook.clustering import codebooks
from weightbook.compression import Choice, _objective, plan_of

X, UNSEEN = subjects.correlated(128), subjects.correlated(500, seed=1)


class GoalsTest(helpers.TestCase):
    def packed(self, model):
        path = helpers.temp_dir(self) / "model.safetensors"
        wb.export.save_packed(model, path)
        return path.read_bytes()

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

    def test_a_size_is_kept_and_its_plan_gives_the_same_file(self):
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
            model.weights[2].assign(np.arange(stack[0].units) % 2)  # A chance codebook.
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

    def test_an_error_is_kept_by_a_model_that_is_not_much_too_large(self):
        model = subjects.mlp()
        clustered = wb.compress(model, max_error=0.05, calibration_data=X, tuning_steps=0)
        self.assertLessEqual(subjects.error(model, clustered, X), 0.05)
        self.assertBetween(subjects.error(model, clustered, UNSEEN), 0.03, 0.055)

    def test_an_error_that_overrides_rule_out(self):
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

    def test_awkward_weights(self):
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


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, i):
        return X[64 * i : 64 * i + 64], np.zeros(64)


class DataTest(helpers.TestCase):
    @parameterized.named_parameters(
        ("float64", lambda: X.astype("float64")),
        ("tensor", lambda: tf.constant(X)),
        ("list", lambda: [X]),
        ("with_labels", lambda: (X, np.zeros(128))),
        ("dataset", lambda: tf.data.Dataset.from_tensor_slices((X, X[:, 0])).batch(50)),
        ("py_dataset", Batches),
        ("generator", lambda: ((x,) for x in np.split(X, 4))),
    )
    def test_forms(self, make):
        batches = data.calibration_batches(subjects.mlp(), make(), None)
        self.assertAllEqual(np.concatenate(keras.tree.flatten(batches)), X)
        self.assertGreaterEqual(len(batches), 8)

    def test_endless_data_is_cut(self):
        endless = tf.data.Dataset.from_tensors(X[:100]).repeat()
        self.assertEqual(
            sum(map(len, data.calibration_batches(subjects.mlp(), endless, 100))), 4096
        )

    def test_a_pair_is_both_inputs_of_a_model_with_a_fixed_batch(self):
        inputs = [keras.Input((48,), batch_size=50) for _ in range(2)]
        model = keras.Model(
            inputs, keras.ops.reshape(layers.Dense(2)(inputs[0] - inputs[1]), (100,))
        )
        batches = data.calibration_batches(model, (X, -X), None)
        self.assertAllEqual(batches, [(X[:50], -X[:50]), (X[50:100], -X[50:100])])

    def test_the_batch_that_built_a_model_does_not_bind_it(self):
        model = keras.Sequential([layers.Dense(2)])
        model(UNSEEN)
        self.assertLen(data.calibration_batches(model, X, None), 8)

    def test_batches_of_different_lengths(self):
        model, ids = models.BY_NAME["tied"].build()
        data = iter([(ids,), (ids[:, :3],)])
        clustered = wb.compress(model, bits=5, calibration_data=data, tuning_steps=2)
        self.assertLess(subjects.error(model, clustered, ids), 0.1)

    def test_what_the_outputs_are_taken_for(self):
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
