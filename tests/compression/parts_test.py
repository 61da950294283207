"""The numerical parts, each against a reference of its own."""

import itertools

import kmeans1d
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers, ops

from tests import helpers
from tests.conformance import models
from weightbook._codebooks import weighted_kmeans
from weightbook._model.structure import walking
from weightbook.clustering import _kinds
from weightbook.compression import (
    _allocation,
    _calibration,
    _compensation,
    _objective,
    _progress,
    _running,
    _uses,
)


class CentroidsTest(helpers.TestCase):
    @parameterized.parameters((500, 4, True), (500, 16, True), (50_000, 16, False))
    def test_weights_count_as_repeats(self, count, k, exact):
        rng = np.random.default_rng(count + k)
        values = rng.standard_t(4, (2, count)).astype("float32")
        repeats = 1 + 3 * (values > 0.5)
        found = weighted_kmeans.weighted(values, repeats.astype("float32"), k, exact)
        for row, times, centroids in zip(values, repeats, found, strict=True):
            expanded = np.repeat(row, times)
            best = np.array(kmeans1d.cluster(expanded, k).centroids)
            ours, least = (np.square(expanded[:, None] - c).min(1).sum() for c in (centroids, best))
            self.assertLess(ours, least * (1.00001 if exact else 1.02))

    def test_few_distinct_values_are_kept(self):
        values = np.float32([[3, 3, 3, 3, 3], [0, 0.1, 0, 1e6, 0.1]])
        found = weighted_kmeans.weighted(values, np.ones_like(values), 4)
        self.assertAllEqual(found, np.float32([[3, 3, 3, 3], [0, 0.1, 1e6, 1e6]]))


class CompensationTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        inputs = helpers.normal(400, 20) @ helpers.normal(20, 90) + helpers.normal(400, 90, seed=1)
        self.hessian, self.matrix = inputs.T.astype("f8") @ inputs, helpers.normal(90, 7, seed=2)
        self.centroids, self.groups = np.float32([[-1, 0, 0.5, 2], [-1, 1, 1, 1]]), np.arange(7) % 2
        self.table = _compensation.Table(self.centroids, self.groups)

    def test_equals_gptq_with_an_inverse_for_each_column(self):
        feedback = _compensation.Feedback.of(self.hessian)
        indices, _, losses = _compensation.rounded(self.matrix, self.table, [feedback])
        values, order, table = self.matrix.astype("f8"), feedback.order, self.centroids[self.groups]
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
        feedbacks = _compensation.scaled(list(map(_compensation.Feedback.of, blocks)), factors)
        indices, _, losses = _compensation.rounded(self.matrix, self.table, feedbacks)
        errors = (self.matrix - self.centroids[self.groups, indices]) * factors[:, None]
        self.assertAllClose(losses, np.einsum("ic,ij,jc->c", errors, whole, errors), 1e-4)


class Custom(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.kernel = function, self.add_weight(shape=(4, 5), name="kernel")

    def call(self, x):
        return self.function(x, self.kernel)


class UsesTest(helpers.TestCase):
    def summed(self, model, x):
        """How many uses the first weight has, their outer products, and its true gradient."""
        model(x)
        weight = walking.weights(model)[0]
        axis, counts = _kinds.channel_axes(weight), []
        channels, _ = _calibration.matrix_shape(weight)

        @tf.function(autograph=False)
        def run(x):
            tensor = tf.identity(weight.variable.value)
            (y,) = _running.outputs(model, x, {weight: tensor})
            uses = _uses.uses_of(tensor, axis) or []
            counts.append(len(uses))
            whole, *parts = tf.gradients(tf.sin(y), [tensor, *(use.output for use in uses)])
            total = 0.0
            for use, gradient in zip(uses, parts, strict=True):
                left, right = use.factors(gradient)
                left = tf.one_hot(left, channels) if left.dtype.is_integer else left
                total += tf.matmul(left, right, transpose_a=True)
            return total, tf.convert_to_tensor(whole)

        total, whole = run(tf.constant(x))
        return counts[0], total, np.moveaxis(whole, axis, range(len(axis))).reshape(channels, -1)

    @parameterized.named_parameters(
        ("dense", lambda: layers.Dense(3), (5, 4)),
        ("one_output", lambda: layers.Dense(1), (4,)),
        ("heads", lambda: layers.EinsumDense("abc,cde->abde", (5, 2, 3)), (5, 4)),
        ("from_heads", lambda: layers.EinsumDense("abcd,dce->abe", (5, 3)), (5, 2, 4)),
        ("ellipsis", lambda: layers.EinsumDense("...c,dc->...d", 3), (5, 4)),
        ("conv1d", lambda: layers.Conv1D(3, 2, padding="causal", dilation_rate=2), (7, 2)),
        ("conv2d", lambda: layers.Conv2D(3, (2, 3), strides=2, padding="same"), (7, 6, 2)),
        ("conv3d", lambda: layers.Conv3D(3, 2), (3, 4, 3, 2)),
        ("on_the_left", lambda: Custom(lambda x, w: tf.matmul(w, x, True)), (4, 3)),
        ("backwards", lambda: Custom(lambda x, w: x @ ops.transpose(w)), (5,)),
        ("tensordot", lambda: Custom(lambda x, w: tf.tensordot(x, w, 1)), (3, 4)),
    )
    def test_the_factors_multiply_to_the_gradient(self, layer, shape):
        count, total, whole = self.summed(layer(), helpers.normal(6, *shape))
        self.assertEqual(count, 1)
        self.assertAllClose(total, whole, atol=1e-4)

    def test_a_tied_table_is_seen_in_both_roles(self):
        count, total, whole = self.summed(*models.BY_NAME["tied"].build())
        self.assertEqual(count, 2)
        self.assertAllClose(total, whole, atol=1e-4)

    def test_a_weight_with_any_other_use_has_none(self):
        layer = Custom(lambda x, w: x @ w + x @ tf.square(w))
        self.assertEqual(self.summed(layer, helpers.normal(6, 4))[0], 0)


class CalibrationTest(helpers.TestCase):
    @parameterized.parameters(("values", None), ("logits", None), ("probabilities", "softmax"))
    def test_the_curvature_predicts_the_loss(self, kind, activation):
        model = helpers.sequential((12,), layers.Dense(10, "tanh"), layers.Dense(6, activation))
        x = tf.constant(helpers.normal(1500, 12) * np.linspace(0.1, 1, 12, dtype="float32"))
        expected, weights = _running.outputs(model, x, {}), walking.weights(model)[::2]
        objective = _objective.Objective.of(model, expected, kind)
        found, _ = _calibration.calibrate(model, weights, [x], objective, _progress.Progress(False))
        for weight in weights:
            curvature, predicted, measured = found[weight.key], 0, 0
            for seed in range(8):
                change = 0.02 * helpers.normal(*weight.variable.shape, seed=seed)
                costs = np.einsum("ic,ij,jc->c", change, curvature.blocks[0], change)
                predicted += costs @ curvature.importance
                actual = _running.outputs(model, x, {weight: weight.variable + change})
                measured += objective.loss(expected, actual)
            self.assertBetween(predicted / float(measured), 0.8, 1.35)


class AllocationTest(helpers.TestCase):
    def test_against_trying_every_selection(self):
        rng = np.random.default_rng(0)
        for _ in range(30):
            menus = {
                key: [
                    _allocation.Option(None, int(size), rng.uniform(0.5, 2) / size**2)
                    for size in rng.integers(10, 100, 5)
                ]
                for key in "abc"
            }
            every = [dict(zip("abc", o, strict=True)) for o in itertools.product(*menus.values())]
            frontier = _allocation.Frontier(menus)
            self.assertEqual(frontier.sizes[0], min(map(_allocation.size, every)))
            for size, loss in zip(frontier.sizes, frontier.losses, strict=True):
                least = min(_allocation.loss(s) for s in every if _allocation.size(s) <= size)
                self.assertAllClose(loss, least, atol=1e-12)
                roomier = frontier.within(size + 7)
                self.assertLessEqual(_allocation.size(roomier), size + 7)
                self.assertLessEqual(_allocation.loss(roomier), least + 1e-12)


if __name__ == "__main__":
    tf.test.main()
