"""Fitting codebooks to one weight, against the loss computed from its decoded values."""

import functools

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

from tests import helpers
from weightbook import _model
from weightbook.compression import Choice
from weightbook.compression._measure.calibration import Curvature
from weightbook.compression._solve.channel_feedback import ChannelFeedback
from weightbook.compression._solve.coded_fitting import CodedFitter
from weightbook.compression._solve.fitting import Fitter
from weightbook.compression._solve.grid_fitting import GridFitter
from weightbook.export._targets import target_named


@helpers.quick
class FitterTest(helpers.TestCase):
    @parameterized.product(
        is_table=(False, True),
        choice=(
            Choice(3, "tensor"),
            Choice(2, "channel"),
            Choice(3, "group"),
            Choice(3.5, "mixed"),
        ),
    )
    def test_the_size_and_the_loss_are_as_estimated(self, is_table, choice):
        channels, columns = 200, 40  # More channels than are sampled.
        rows = helpers.normal(channels, columns) * np.exp(helpers.normal(channels, 1, seed=1) / 2)
        layer = layers.Embedding(channels, columns) if is_table else layers.Dense(channels)
        layer.build((None, columns))
        weight = _model.weights(layer)[0]
        weight.variable.assign(rows if is_table else rows.T)
        inputs = helpers.normal(99, 9, seed=2) @ helpers.normal(9, columns, seed=3)
        hessian = inputs.T @ inputs / 99 + np.eye(columns, dtype="float32")
        importance = np.random.default_rng(0).dirichlet(np.full(channels, 3))
        fitter = Fitter(weight, Curvature(importance, [hessian]))

        codebook = fitter.fit(choice)
        self.assertEqual(codebook.spec, fitter.spec(choice))
        self.assertEqual(codebook.spec.mean_bits, choice.bits)
        errors = (codebook.dense() if is_table else codebook.dense().T) - rows
        loss = np.einsum("ci,ij,cj,c", errors, hessian, errors, importance)
        self.assertBetween(loss / fitter.estimate_losses([choice])[choice], 0.5, 1.25)


@helpers.quick
class EveryFitterTest(helpers.TestCase):
    @parameterized.parameters(
        (Fitter, Choice(3, "group")),
        (Fitter, Choice(3, "tensor")),
        (functools.partial(GridFitter, target=target_named("litert")), Choice(4, "channel")),
        (CodedFitter, Choice(3, "coded")),
    )
    def test_feedback_between_channels_lowers_the_loss(self, fitter, choice):
        (layer := layers.Dense(64)).build((None, 96))
        weight, hessian = _model.weights(layer)[0], np.eye(96, dtype="float32")
        mixing = helpers.normal(6, 64)
        covariance = mixing.T @ mixing / 6 + np.eye(64, dtype="float32") / 2
        importance, losses = np.diag(covariance) / np.trace(covariance), []
        for known in None, covariance:
            curvature = Curvature(importance, [hessian], channel_covariance=known)
            errors = fitter(weight, curvature).fit(choice).dense() - layer.kernel.numpy()
            losses.append(np.einsum("ic,cd,id", errors, covariance, errors))
        self.assertLess(losses[1], 0.8 * losses[0])

    def test_the_importance_that_is_left_gives_the_true_loss(self):
        mixing, matrix = helpers.normal(6, 30), helpers.normal(20_000, 30, seed=1)
        covariance = mixing.T @ mixing + np.eye(30)
        feedback = ChannelFeedback(
            Curvature(np.diag(covariance), [], channel_covariance=covariance)
        )
        rounded = np.empty_like(matrix)

        def round_part(channels, targets):
            rounded[:, channels] = np.rint(4 * targets) / 4
            return rounded[:, channels]

        feedback.round(matrix, round_part)
        loss = np.einsum("ic,cd,id", matrix - rounded, covariance, matrix - rounded) / len(matrix)
        # Rounding to a step s leaves a squared error of s^2 / 12.
        self.assertAllClose(loss, feedback.importance.sum() / 4**2 / 12, rtol=0.02)


if __name__ == "__main__":
    tf.test.main()
