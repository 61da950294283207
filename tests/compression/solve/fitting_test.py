"""Fitting codebooks to one weight, against the loss computed from its decoded values."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

from tests import helpers
from weightbook import _model
from weightbook.compression import Choice
from weightbook.compression._measure.calibration import Curvature
from weightbook.compression._solve.fitting import Fitter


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


if __name__ == "__main__":
    tf.test.main()
