"""`compress`, `compare` and `distill` on models with state, noise, masks or no gradient."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.compression import subjects
from weightbook.clustering import codebooks

X, UNSEEN = subjects.correlated(256), subjects.correlated(256, seed=1)


class Noise(keras.Layer):
    """Samples at inference, as the encoder of a VAE does."""

    def __init__(self, from_keras, **kwargs):
        super().__init__(**kwargs)
        self.from_keras, self.seeds = from_keras, keras.random.SeedGenerator(1)

    def call(self, x):
        if self.from_keras:
            return x + keras.random.normal(tf.shape(x), seed=self.seeds)
        return x + tf.random.normal(tf.shape(x))

    def get_config(self):
        return super().get_config() | {"from_keras": self.from_keras}


class Suppress(keras.Layer):
    def call(self, raw):
        corner, size, scores = tf.split(tf.sigmoid(tf.reshape(raw, [-1, 16, 6])), 3, -1)
        boxes = tf.concat([corner, corner + size], -1)[:, :, None]
        found = tf.image.combined_non_max_suppression(boxes, scores, 4, 4, clip_boxes=False)
        return found.nmsed_scores


class TopClass(keras.Layer):
    def call(self, logits):
        return tf.argmax(logits, -1)


class Positives(keras.Layer):
    def call(self, x):
        return tf.boolean_mask(x, x[:, 0] > 0)


class Mask(keras.Layer):
    def __init__(self, value, **kwargs):
        super().__init__(**kwargs)
        self.value = value

    def call(self, logits):
        return tf.where(tf.range(10) < 7, logits, float(self.value))

    def get_config(self):
        return super().get_config() | {"value": self.value}


def ending_in(layer, units=10):
    stack = layers.Dense(96, "relu", name="hidden"), layers.Dense(units, name="out"), layer
    return helpers.sequential((48,), *stack)


def error_before_the_end(model, clustered):
    cut = (keras.Sequential(each.layers[:2]) for each in (model, wb.strip_clustering(clustered)))
    return subjects.error(*cut, UNSEEN)


def every_value(model):
    return [variable.numpy() for variable in model.variables]


class StateTest(helpers.TestCase):
    @helpers.quick
    def test_a_stateful_rnn_keeps_its_state(self):
        x = helpers.normal(32, 3, 8)
        rnn = layers.LSTM(16, stateful=True, name="rnn")
        model = keras.Sequential([keras.Input(batch_shape=(4, 3, 8)), rnn, layers.Dense(4)])
        model(x[:4])
        before = [state.numpy() for state in rnn.states]
        self.assertGreater(np.abs(before).max(), 0.1)
        clustered = wb.compress(model, bits=6, calibration_data=x, tuning_steps=0)
        self.assertBetween(wb.compare(model, clustered, x).error, 1e-4, 0.05)
        for each in rnn, clustered.layer.layers[0]:
            self.assertAllEqual([state.numpy() for state in each.states], before)

    @parameterized.parameters(True, False)
    def test_noise_does_not_count_as_error(self, from_keras):
        model = ending_in(Noise(from_keras))
        before = every_value(model)
        self.assertEqual(wb.compare(model, model, X).error, 0)
        clustered = wb.compress(model, max_error=0.02, calibration_data=X, tuning_steps=0)
        self.assertBetween(wb.compare(model, clustered, UNSEEN).error, 0.005, 0.025)
        self.assertAllClose(every_value(model), before, 0, 0)
        self.assertGreater(np.abs(model(X) - model(X)).mean(), 0.5)


class OutputsTest(helpers.TestCase):
    @parameterized.parameters((Suppress, 96), (TopClass, 10), (Positives, 10))
    def test_what_comes_before_a_step_without_a_gradient_is_calibrated(self, layer, units):
        model = ending_in(layer(), units)
        calibrated = wb.compress(model, bits=3, calibration_data=X, tuning_steps=3)
        errors = [error_before_the_end(model, m) for m in (calibrated, wb.compress(model, bits=3))]
        self.assertLess(errors[0], errors[1] / 2)

    @parameterized.parameters(-1e4, -1e9, "-inf")
    @helpers.quick
    def test_masked_logits_do_not_hide_the_error(self, value):
        model = ending_in(Mask(value))
        clustered = wb.cluster_weights(model, 4)
        expected, actual = (np.asarray(each(UNSEEN))[:, :7] for each in (model, clustered))
        self.assertNear(
            wb.compare(model, clustered, UNSEEN).error,
            np.linalg.norm(actual - expected) / np.linalg.norm(expected),
            1e-4,
        )

    def test_masked_logits_are_compressed_as_the_others_are(self):
        model = ending_in(Mask("-inf"))
        options = {"bits": 3, "calibration_data": X, "outputs": "logits", "tuning_steps": 10}
        ours, plain = wb.compress(model, **options), wb.cluster_weights(model, 8)
        found = [wb.compare(model, m, UNSEEN, outputs="logits").divergence for m in (ours, plain)]
        self.assertBetween(found[0], 0, found[1] / 3)


class KernelsTest(helpers.TestCase):
    @parameterized.named_parameters(
        ("recurrent", lambda: layers.GRU(32), (6, 48), 2),
        ("depthwise", lambda: layers.DepthwiseConv2D(5, depth_multiplier=4), (8, 8, 48), 1),
        ("grouped", lambda: layers.Conv2D(32, 3, groups=2), (4, 4, 48), 1),
    )
    def test_they_get_error_compensation(self, make, shape, count):
        # Neighbouring places are alike, as they are in an image or a signal.
        base = subjects.correlated(256).reshape(256, *[1] * (len(shape) - 1), 48)
        x, unseen = np.split(base + 0.1 * helpers.normal(256, *shape), 2)
        model = helpers.sequential(shape, make())
        options = {"bits": 2, "overrides": {"*kernel": {"bits": 2, "granularity": "tensor"}}}
        calibrated = wb.compress(model, calibration_data=x, tuning_steps=0, **options)
        plain = wb.compress(model, **options)
        self.assertLen(codebooks(calibrated), count)
        errors = [subjects.error(model, each, unseen) for each in (calibrated, plain)]
        self.assertLess(errors[0], 0.7 * errors[1])


if __name__ == "__main__":
    tf.test.main()
