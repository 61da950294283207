"""One selection, and one vocabulary for `overrides`, serve `cluster_weights` and `compress`."""

import json

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.conformance import models
from weightbook import _model


def cluster(model, overrides):
    return wb.cluster_weights(model, 2, overrides=overrides)


def compress(model, overrides):
    return wb.compress(model, bits=1, overrides=overrides)


@helpers.quick
class SpellingTest(helpers.TestCase):
    @parameterized.product(
        function=[cluster, compress],
        options=[
            {"bits": 2, "granularity": "channel"},
            {"number_of_clusters": 4, "cluster_per_channel": True},
            {"bits": 2, "cluster_per_channel": True},
        ],
    )
    def test_each_function_takes_each_spelling(self, function, options):
        model = models.mlp()
        books = wb.clustering.codebooks(function(model, {"hidden": None, "out": options}))
        shapes = {key: book.centroids.shape for key, book in books.items()}
        self.assertEqual(shapes, {"out/kernel": (model.output_shape[-1], 4)})

    @parameterized.parameters(cluster, compress)
    def test_min_size(self, function):
        report = wb.clustering.report(function(models.mlp(), {"out": {"min_size": 10**6}}))
        self.assertEqual(list(report.clustered), ["hidden/kernel"])
        self.assertEqual(report.skipped["out/kernel"], "fewer than min_size=1000000 values")

    def test_a_saved_config_has_one_spelling(self):
        config = cluster(models.mlp(), {"out": {"bits": 3, "granularity": "tensor"}}).get_config()
        expected = {"number_of_clusters": 8, "cluster_per_channel": False}
        self.assertEqual(json.loads(config["overrides"]), [["out", False, expected]])

    @parameterized.parameters(
        (cluster, {"bits": 2, "number_of_clusters": 4}, "Give only one"),
        (compress, {"bits": 2, "granularity": "group", "cluster_per_channel": True}, "only one"),
        (cluster, {"bits": 2.5}, "bits must be an integer from 1 to 16"),
        (cluster, {"granularity": "group"}, "Outside compress, granularity must be one of"),
        (compress, {"number_of_clusters": 5}, "must be a power of two"),
        (compress, {"cluster_per_channel": True}, "give the bits"),
        (compress, {"bits": 2, "preserve_sparsity": 1}, "True or False"),
    )
    def test_what_does_not_translate(self, function, options, message):
        with self.assertRaisesRegex(ValueError, rf"In overrides\['out'\]: .*{message}"):
            function(models.mlp(), {"out": options})


@helpers.quick
class SelectTest(helpers.TestCase):
    def test_random_rules_for_single_weights(self):
        weights = _model.weights(models.BY_NAME["convolutional"].build()[0])
        keys, rng = [weight.key for weight in weights], np.random.default_rng(0)
        kernels = ["conv/kernel", "separable/pointwise_kernel", "up/kernel"]
        for _ in range(100):
            rules, expected = [], {key: {} for key in kernels}
            for key in rng.choice(keys, 8).tolist():
                options = rng.choice([None, {}, {"a": 1}, {"a": 2}, {"b": 3}])
                rules.append(_model.Rule(key, False, options))
                if options is None:
                    expected.pop(key, None)
                else:
                    expected.setdefault(key, {}).update(options)
            selection = _model.select(weights, _model.classify, rules)
            self.assertEqual(selection.chosen, expected)
            self.assertCountEqual([*selection.chosen, *selection.skipped], keys)
            self.assertTrue(all(selection.skipped.values()))
            self.assertEqual(selection.excluded, {r.selector for r in rules} - set(expected))


@keras.saving.register_keras_serializable("tests")
class CoarseTable(keras.Layer):
    """It saves a table, and computes with the means of that table's pairs of rows."""

    def build(self, shape):
        self.fine = self.add_weight((2 * shape[1], shape[2]), name="embeddings", trainable=False)
        self.coarse = self.add_weight(shape[1:], name="coarse_embeddings")
        self.load_own_variables({"1": self.fine.numpy()})

    def call(self, x):
        return x + self.coarse

    def load_own_variables(self, store):
        self.fine.assign(store["1"])
        self.coarse.assign((self.fine[::2] + self.fine[1::2]) / 2)


class DerivedWeightsTest(helpers.TestCase):
    @parameterized.parameters(cluster, compress)
    def test_a_model_that_computes_a_weight_on_loading_is_the_same_afterwards(self, function):
        model = helpers.sequential((16, 32), CoarseTable(), keras.layers.Dense(32))
        small, x = function(model, {}), helpers.normal(2, 16, 32) / 10
        for each in small, wb.strip_clustering(small):
            self.assertAllClose(self.reloaded(each)(x), small(x))


if __name__ == "__main__":
    tf.test.main()
