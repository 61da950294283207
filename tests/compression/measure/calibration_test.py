"""The estimated curvature, against the measured loss."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

from tests import helpers
from weightbook import _model
from weightbook.compression import _objective, _running
from weightbook.compression._measure import calibration


@helpers.quick
class CalibrationTest(helpers.TestCase):
    @parameterized.parameters(
        ("values", None),
        ("logits", None),
        ("probabilities", "softmax"),
        ("probabilities", "sigmoid"),
    )
    def test_the_curvature_predicts_the_loss(self, kind, activation):
        model = helpers.sequential((12,), layers.Dense(10, "tanh"), layers.Dense(6, activation))
        x = tf.constant(helpers.normal(1500, 12) * np.linspace(0.1, 1, 12, dtype="float32"))
        runner = _running.Runner(model, [x], holds_out=False)
        expected, weights = runner.expected(0), _model.weights(model)[::2]
        objective = _objective.Objective.of(model, expected, kind)
        found, _ = calibration.calibrate(runner, weights, objective)
        for weight in weights:
            curvature, predicted, measured = found[weight.key], 0, 0
            for seed in range(8):
                change = 0.02 * helpers.normal(*weight.variable.shape, seed=seed)
                costs = np.einsum("ic,ij,jc->c", change, curvature.blocks[0], change)
                predicted += costs @ curvature.importance
                actual = runner.outputs(x, {weight: weight.variable + change})
                measured += objective.loss(expected, actual)
            self.assertBetween(predicted / float(measured), 0.8, 1.35)

    @parameterized.parameters((layers.GlobalAveragePooling2D, 5, 20), (layers.Flatten, 0.8, 1.3))
    def test_before_pooling_an_error_that_is_alike_everywhere_costs_more(self, last, low, high):
        model = helpers.sequential((12, 12, 2), layers.Conv2D(4, 3), last())
        runner = _running.Runner(model, [tf.constant(helpers.normal(64, 12, 12, 2))], False)
        objective = _objective.Objective.of(model, runner.expected(0), "values")
        found, _ = calibration.calibrate(runner, _model.weights(model)[:1], objective)
        (hessian,), signs = next(iter(found.values())).blocks, np.repeat([1, -1] * 4 + [0], 2)
        self.assertBetween(hessian.sum() / 18 / (signs @ hessian @ signs / 16), low, high)


if __name__ == "__main__":
    tf.test.main()
