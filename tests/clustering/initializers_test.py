"""Where the centroids start."""

import kmeans1d
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from weightbook.clustering import CentroidInitialization

DISTRIBUTIONS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "heavy_tails": lambda rng, n: rng.standard_t(2, n),
    "modes": lambda rng, n: rng.normal(rng.integers(0, 9, n) ** 2, 0.3),
    "repeats": lambda rng, n: rng.poisson(40, n),
    "outlier": lambda rng, n: np.append(rng.normal(size=n - 1), 1e3),
}


def codebook(kernel, k, *args, **kwargs):
    source = helpers.sequential(kernel.shape[:1], layers.Dense(kernel.shape[1], use_bias=False))
    source.set_weights([kernel])
    (book,) = wb.clustering.codebooks(wb.cluster_weights(source, k, *args, **kwargs)).values()
    return book


def squared_error(values, clustered):
    return np.square(values.astype("f8") - clustered).sum()


def least_error(values, k):
    labels, centroids = kmeans1d.cluster(values.astype("f8").tolist(), k)
    return squared_error(values, np.take(centroids, labels))


class InitialiserTest(helpers.TestCase):
    @parameterized.parameters(*DISTRIBUTIONS)
    def test_optimal_is_exact_in_each_channel(self, name):
        rng = np.random.default_rng(0)
        for n, k in (9, 2), (70, 5), (400, 16), (3000, 50):
            kernel = np.stack([DISTRIBUTIONS[name](rng, n) for _ in range(4)], 1).astype("f4")
            dense = codebook(kernel, k, cluster_per_channel=True).dense()
            for column, clustered in zip(kernel.T, dense.T, strict=True):
                self.assertAllClose(squared_error(column, clustered), least_error(column, k))

    @parameterized.parameters(*DISTRIBUTIONS)
    def test_optimal_is_exact_where_clusters_have_many_members(self, name):
        values = DISTRIBUTIONS[name](np.random.default_rng(0), 9000).astype("f4")
        for k in 2, 3, 8:
            dense = codebook(values.reshape(-1, 100), k).dense().ravel()
            self.assertAllClose(squared_error(values, dense), least_error(values, k))

    @parameterized.product(per_channel=[False, True], sparse=[False, True])
    def test_weights_that_start_together_start_as_each_would_alone(self, per_channel, sparse):
        source = helpers.sequential((9,), *(layers.Dense(units) for units in (9, 9, 5)))
        source.set_weights([np.maximum(w, -0.1) + 0.1 for w in source.get_weights()])
        options = {"cluster_per_channel": per_channel, "preserve_sparsity": sparse}
        together = wb.cluster_weights(source, 4, **options)
        alone = [wb.cluster_weights(layer, 4, **options) for layer in source.layers]
        for role in "centroids", "indices":
            expected = [helpers.named(layer, role)[0].numpy() for layer in alone]
            self.assertAllClose([v.numpy() for v in helpers.named(together, role)], expected)
        stored = [v.numpy().view("uint8") for v in helpers.named(together, "indices")]
        for found, book in zip(stored, wb.clustering.codebooks(together).values(), strict=True):
            self.assertAllEqual(found[: book.indices.size], book.indices.ravel())

    @parameterized.product(
        [{"n": 200_000, "excess": 1e-7}, {"n": 300_000, "excess": 1e-3}],
        name=["heavy_tails", "modes"],
    )
    def test_optimal_on_large_weights(self, n, excess, name):
        values = DISTRIBUTIONS[name](np.random.default_rng(0), n).astype("f4")
        dense = codebook(values.reshape(-1, 100), 16).dense().ravel()
        self.assertLessEqual(squared_error(values, dense), least_error(values, 16) * (1 + excess))

    @parameterized.parameters("heavy_tails", "modes", "outlier")
    def test_optimal_on_a_weight_that_is_shortened_to_runs(self, name):
        values = DISTRIBUTIONS[name](np.random.default_rng(0), 1_700_000).astype("f4")
        dense = codebook(values.reshape(-1, 1000), 3).dense().ravel()
        self.assertLessEqual(squared_error(values, dense), least_error(values, 3) * 1.001)

    def test_optimal_with_zeros_kept(self):
        kernel = helpers.normal(50, 10) * (helpers.normal(50, 10, seed=1) > 0)
        dense = codebook(kernel, 6, preserve_sparsity=True).dense()
        self.assertAllClose(squared_error(kernel, dense), least_error(kernel[kernel != 0], 5))

    @parameterized.product(init=list(CentroidInitialization), distinct=[1, 3, 8])
    def test_few_distinct_values_are_kept(self, init, distinct):
        kernel = (np.arange(24).reshape(6, 4) % distinct / 7).astype("f4")
        book = codebook(kernel, 8, init)
        self.assertAllEqual(book.dense(), kernel)
        self.assertLen(book.centroids, 8)

    def test_few_distinct_values_go_on_training(self):
        source = helpers.sequential((3,), layers.Dense(2, kernel_initializer="zeros"))
        losses = helpers.train(wb.cluster_weights(source, 16), helpers.normal(8, 3), 20)
        self.assertLess(losses[-1], 0.9 * losses[0])

    def test_random_is_spread_over_the_range(self):
        kernel = helpers.normal(50, 40) + 5
        centroids = codebook(kernel, 200, "random").centroids
        self.assertAllInRange(centroids, kernel.min(), kernel.max())
        self.assertAllClose(np.std(centroids), np.ptp(kernel) / 12**0.5, rtol=0.15)

    def test_kmeans_plus_plus_on_a_large_weight(self):
        values = DISTRIBUTIONS["modes"](np.random.default_rng(0), 250_000).astype("f4")
        centroids = codebook(values.reshape(-1, 100), 30, "kmeans_plus_plus").centroids
        self.assertAllLess(np.abs(centroids[:, None] - np.arange(9) ** 2).min(0), 0.6)


if __name__ == "__main__":
    tf.test.main()
