"""What `compress` withstands, and what it tells the user."""

import contextlib
import io
import warnings

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.compression import subjects
from weightbook import _data

X, UNSEEN = subjects.correlated(256), subjects.correlated(500, seed=1)


class AbsurdValuesTest(helpers.TestCase):
    def test_a_few_absurd_inputs_are_named_and_do_no_harm(self):
        model, dirty = subjects.mlp(), X.copy()
        dirty[100, 20], dirty[7, 3] = 1e6, -9999
        options = {"bits": 2, "tuning_steps": 0}
        with self.assertWarnsRegex(UserWarning, r"calibration_data .* 2 of its 256 .*input 100"):
            withstood = wb.compress(model, calibration_data=dirty, **options)
        clean = wb.compress(model, calibration_data=X, **options)
        errors = [subjects.error(model, each, UNSEEN) for each in (withstood, clean)]
        self.assertLess(errors[0], 1.2 * errors[1])

    @parameterized.named_parameters(
        ("units", X * np.geomspace(1e-3, 1e6, 48, dtype="float32")),
        ("rare_flags", np.float32(helpers.normal(256, 48) > 2.5)),
        ("long_tails", np.exp(1.5 * helpers.normal(256, 48))),
    )
    @helpers.quick
    def test_ordinary_data_is_left_as_it_is(self, x):
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            batches = _data.calibration_batches(subjects.mlp(), x, None)
        self.assertAllEqual(np.concatenate(batches), x)

    @parameterized.parameters(1e25, -1e13)
    @helpers.quick
    def test_an_absurd_weight_is_refused_by_name(self, value):
        model = subjects.mlp()
        model.weights[0].value[0, 0].assign(value)
        for goal in {"bits": 4}, {"target_bytes": 9000}, {"bits": 4, "runtime": "litert"}:
            with self.assertRaisesRegex(ValueError, "hidden/kernel"):
                wb.compress(model, **goal)

    def test_a_large_weight_does_not_spoil_the_others(self):
        model = helpers.sequential((48,), layers.Dense(64, "tanh"), layers.Dense(16))
        model.weights[0].value[0, 0].assign(1e9)
        for goal in {"bits": 4}, {"target_bytes": 7000}:
            clustered = wb.compress(model, calibration_data=X, tuning_steps=0, **goal)
            self.assertLess(subjects.error(model, clustered, UNSEEN), 0.2, goal)


class MaxErrorTest(helpers.TestCase):
    def test_it_holds_on_new_inputs_however_few_the_batches(self):
        x = helpers.normal(1024, 128)
        model = helpers.sequential((128,), layers.Dense(128, "relu"), layers.Dense(10))
        options = {"max_error": 0.02, "batch_size": 32, "tuning_steps": 0}
        clustered = wb.compress(model, calibration_data=x[:24], **options)
        self.assertLess(subjects.error(model, clustered, x[24:]), 0.024)

    @helpers.quick
    def test_one_input_is_too_few(self):
        with self.assertRaisesRegex(ValueError, "at least two batches"):
            wb.compress(subjects.mlp(), max_error=0.02, calibration_data=X[:1])


class NotesTest(helpers.TestCase):
    def test_the_report_and_the_log_say_which_weights_got_less_and_why(self):
        x = keras.Input((48,))
        hidden = layers.Dense(64, name="hidden")(x)
        dead = layers.Dense(
            64, "relu", bias_initializer=keras.initializers.Constant(-99), name="dead"
        )
        tiny = layers.Dense(2, name="tiny")(hidden[:, :2])
        model = keras.Model(x, [hidden + dead(x), tiny])
        with contextlib.redirect_stdout(printed := io.StringIO()):
            clustered = wb.compress(model, bits=4, calibration_data=X, tuning_steps=0, verbose=True)
        self.assertCountEqual(wb.clustering.codebooks(clustered), ["hidden/kernel", "dead/kernel"])
        for text in printed.getvalue(), str(wb.clustering.report(self.reloaded(clustered))):
            self.assertRegex(text, "dead/kernel .*values alone: its gradient is zero")
            self.assertRegex(text, "tiny/kernel .*the file would not gain")

    @helpers.quick
    def test_a_small_weight_that_needs_large_codebooks_stays_float(self):
        model = helpers.sequential((9,), layers.Dense(16, name="first"), layers.Dense(400))
        # One codebook would lose the small channels, and one for each takes more than the floats.
        scales = np.geomspace(0.01, 100, 16)
        model.weights[0].assign(model.weights[0] * scales)
        model.weights[2].assign(model.weights[2] / scales[:, None])
        clustered = wb.compress(model, bits=3, calibration_data=X[:, :9], tuning_steps=0)
        self.assertIsNone(wb.compression.plan_of(clustered)["first/kernel"])


if __name__ == "__main__":
    tf.test.main()
