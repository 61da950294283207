"""Which weights are clustered, and what the user is told."""

import json

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.conformance import models
from tests.helpers import normal, sequential, train
from weightbook.clustering import ClusterableLayer, ClusteringAlgorithm, Codebook, codebooks, report


def sizes(model):
    return {key: book.centroids.shape for key, book in codebooks(model).items()}


class OverridesTest(helpers.TestCase):
    def test_the_report_gives_each_reason(self):
        source, _ = models.BY_NAME["convolutional"].build()
        source.get_layer("up").trainable = False
        clustered = wb.cluster_weights(
            source, 16, min_size=70, overrides={"conv": {"cluster_per_channel": True}}
        )
        result = report(clustered)
        self.assertEqual(
            result.clustered,
            {
                "conv/kernel": "16 clusters (4-bit) in each of 6 channels",
                "up/kernel": "16 clusters (4-bit), frozen",
            },
        )
        self.assertEqual(
            result.skipped,
            {
                "norm/gamma": "normalization",
                "norm/beta": "normalization",
                "norm/moving_mean": "not a trained weight",
                "norm/moving_variance": "not a trained weight",
                "depthwise/kernel": "depthwise kernel",
                "depthwise/bias": "bias",
                "separable/depthwise_kernel": "depthwise kernel",
                "separable/pointwise_kernel": "fewer than min_size=70 values",
                "separable/bias": "bias",
                "up/bias": "bias",
                "prelu/alpha": "not a kernel",
            },
        )
        printed = []
        clustered.summary(print_fn=printed.append)
        self.assertRegex("\n".join(printed), r"(?s)Conv2D.*Skipped \(11\).*up/bias +bias")

    @parameterized.named_parameters(
        ("layer_name", {"up": {"number_of_clusters": 8}}, {"up/kernel": (8,)}),
        ("exclusion", {"conv/*": None}, {"conv/kernel": None}),
        ("type", {layers.DepthwiseConv2D: {}}, {"depthwise/kernel": (4,)}),
        ("bias", {"up/bias": {"cluster_per_channel": True}}, {"up/bias": (4,)}),
        ("norm", {layers.BatchNormalization: {}}, {"norm/gamma": (4,), "norm/beta": (4,)}),
        (
            "later_wins",
            {"*": None, "conv": {"number_of_clusters": 3}, "c*": {"cluster_per_channel": True}},
            {"conv/kernel": (6, 3), "separable/pointwise_kernel": None, "up/kernel": None},
        ),
        ("threshold", {"up": {"min_size": 81}}, {"up/kernel": None}),
    )
    def test_overrides(self, overrides, changes):
        case = models.BY_NAME["convolutional"]
        clustered = wb.cluster_weights(case.build()[0], 4, overrides=overrides)
        expected = {k: v for k, v in (dict.fromkeys(case.keys, (4,)) | changes).items() if v}
        self.assertEqual(sizes(clustered), expected)
        self.assertEqual(sizes(self.reloaded(clustered)), expected)
        self.assertEqual(report(self.reloaded(clustered)), report(clustered))

    def test_a_type_reaches_the_layers_inside_it(self):
        source, _ = models.BY_NAME["attention"].build()
        clustered = wb.cluster_weights(source, 4, overrides={layers.MultiHeadAttention: None})
        self.assertEqual(list(codebooks(clustered)), ["embed/embeddings", "einsum/kernel"])

    def test_a_kernel_with_one_output_is_a_kernel(self):
        clustered = wb.cluster_weights(sequential((9,), layers.Dense(1, name="d")), 4)
        self.assertEqual(sizes(clustered), {"d/kernel": (4,)})

    def test_spectral_normalization_is_left_alone(self):
        normalized = layers.SpectralNormalization(layers.Dense(4), name="sn")
        clustered = wb.cluster_weights(sequential((6,), normalized, layers.Dense(3, name="d")), 4)
        train(clustered, normal(4, 6))
        self.assertEqual(list(codebooks(clustered)), ["d/kernel"])

    def test_clustering_nothing_warns(self):
        with self.assertWarnsRegex(UserWarning, "No weight of mlp"):
            wb.cluster_weights(models.mlp(), 4, min_size=10**6)

    def test_keys_do_not_depend_on_made_up_names(self):
        case = models.BY_NAME["subclassed"]
        first, second = case.build()[0], case.build()[0]
        self.assertNotEqual(first.weights[0].path, second.weights[0].path)
        self.assertEqual(list(helpers.by_key(first)), list(helpers.by_key(second)))


class Floor(ClusteringAlgorithm):
    def get_pulling_indices(self, weight):
        return tf.argmin(tf.abs(weight[..., None] - 1 - self.cluster_centroids), -1)


@models.register
class BiasOnly(layers.Dense, ClusterableLayer):
    def get_clusterable_weights(self):
        return [("bias", self.bias)]


@models.register
class Custom(BiasOnly):
    def get_clusterable_algorithm(self, weight_name):
        return Floor if weight_name == "bias" else None


@helpers.quick
class ClusterableLayerTest(helpers.TestCase):
    def source(self, cls):
        return sequential((6,), cls(40, bias_initializer=normal_bias, name="d"))

    def test_the_layer_chooses_its_weights(self):
        result = report(wb.cluster_weights(self.source(BiasOnly), 4))
        self.assertEqual(list(result.clustered), ["d/bias"])
        self.assertEqual(result.skipped, {"d/kernel": "not in get_clusterable_weights()"})

    @parameterized.parameters(False, True)
    def test_the_layer_chooses_its_algorithm(self, sparse):
        source = self.source(Custom)
        clustered = wb.cluster_weights(source, 4, overrides={"d": {"preserve_sparsity": sparse}})
        bias, centroids = source.weights[1].numpy(), codebooks(clustered)["d/bias"].centroids
        centroids = centroids[int(sparse) :]
        expected = centroids[np.abs(bias[:, None] - 1 - centroids).argmin(-1)]
        expected *= (bias != 0) | (not sparse)
        self.assertAllClose(self.reloaded(clustered)(np.zeros((1, 6)))[0], expected)
        losses = train(clustered, normal(8, 6))
        self.assertLess(losses[-1], losses[0])

    def test_an_algorithm_cannot_be_per_channel(self):
        with self.assertRaisesRegex(ValueError, "d/bias has its own ClusteringAlgorithm"):
            wb.cluster_weights(self.source(Custom), 4, cluster_per_channel=True)

    @parameterized.parameters(("SUM", [3.0, 4.0, 0.0]), ("AVG", [1.5, 4.0, 0.0]))
    def test_the_algorithm_by_itself(self, aggregation, expected):
        centroids, weight = tf.Variable([0.0, 1.0, 9.0]), tf.Variable([0.1, -2.0, 0.9])
        algorithm = ClusteringAlgorithm(centroids, aggregation)
        with tf.GradientTape() as tape:
            values = algorithm.get_clustered_weight(algorithm.get_pulling_indices(weight), weight)
            loss = tf.reduce_sum(values * [1.0, 2.0, 4.0])
        self.assertAllEqual(values, [0, 0, 1])
        self.assertAllEqual(tape.gradient(loss, [centroids, weight]), [expected, [1, 2, 4]])


@models.register
def normal_bias(shape, dtype=None):
    return np.where(np.arange(shape[0]) % 5, normal(*shape), 0)


@helpers.quick
class CodebookTest(helpers.TestCase):
    @parameterized.parameters((2, 1), (3, 2), (16, 4), (17, 5), (256, 8), (257, 9))
    def test_bits_and_bytes(self, k, bits):
        book = Codebook(np.zeros((5, k), "float32"), np.zeros((3, 5), "uint8"), (1,))
        self.assertEqual(book.bits, bits)
        self.assertEqual(book.nbytes, 20 * k + -(-15 * bits // 8))

    @parameterized.parameters((256, 1), (300, 2))
    def test_the_size_of_the_stored_indices(self, k, bytes_each):
        clustered = wb.cluster_weights(sequential((40,), layers.Dense(20)), k)
        (indices,) = helpers.named(clustered, "indices")
        self.assertEqual(indices.numpy().nbytes, 800 * bytes_each)

    def test_an_index_beyond_its_codebook_is_an_error(self):
        book = Codebook(np.zeros((2, 4), "float32"), np.uint8([[4, 0], [0, 0]]), (0,))
        with self.assertRaisesRegex(IndexError, "beyond the centroids"):
            book.dense()

    def test_the_config_is_json(self):
        clustered = wb.cluster_weights(models.mlp(), np.int64(4), overrides={layers.Dense: {}})
        rebuilt = keras.models.model_from_json(json.dumps(json.loads(clustered.to_json())))
        self.assertEqual(sizes(rebuilt), sizes(clustered))


if __name__ == "__main__":
    tf.test.main()
