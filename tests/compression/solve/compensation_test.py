"""Rounding with error compensation, against GPTQ as its paper gives it."""

import numpy as np
import tensorflow as tf

from tests import helpers
from weightbook.compression._solve import compensation


@helpers.quick
class CompensationTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        inputs = helpers.normal(400, 20) @ helpers.normal(20, 90) + helpers.normal(400, 90, seed=1)
        self.hessian, self.matrix = inputs.T.astype("f8") @ inputs, helpers.normal(90, 7, seed=2)
        self.centroids, self.groups = np.float32([[-1, 0, 0.5, 2], [-1, 1, 1, 1]]), np.arange(7) % 2
        self.search = compensation.CentroidSearch(self.centroids, self.groups)

    def test_equals_gptq_with_an_inverse_for_each_column(self):
        factored = compensation.FactoredHessian.of([self.hessian])
        indices, _, losses = factored.round(self.matrix, self.search)
        values, order, table = (
            self.matrix.astype("f8"),
            np.argsort(-np.diag(self.hessian)),
            self.centroids[self.groups],
        )
        for step, column in enumerate(order):
            chosen = np.abs(values[column, :, None] - table).argmin(1)
            self.assertAllEqual(indices[column], chosen)
            inverse = np.linalg.inv(self.hessian[np.ix_(order[step:], order[step:])])
            error = values[column] - table[np.arange(7), chosen]
            values[order[step:]] -= np.outer(inverse[0] / inverse[0, 0], error)
        errors = self.matrix - self.centroids[self.groups, indices]
        self.assertAllClose(losses, np.einsum("ic,ij,jc->c", errors, self.hessian, errors), 1e-4)

    def test_blocks_and_scaled_columns_give_the_true_loss(self):
        blocks = self.hessian[:50, :50], np.diag(self.hessian)[50:]
        whole = np.diag(np.diag(self.hessian))
        whole[:50, :50] = blocks[0]
        factors = np.exp(helpers.normal(90) / 3)
        factored = compensation.FactoredHessian.of(blocks).scaled(factors)
        indices, _, losses = factored.round(self.matrix, self.search)
        errors = (self.matrix - self.centroids[self.groups, indices]) * factors[:, None]
        self.assertAllClose(losses, np.einsum("ic,ij,jc->c", errors, whole, errors), 1e-4)


if __name__ == "__main__":
    tf.test.main()
