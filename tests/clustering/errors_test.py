"""Bad input names its cause, and changes nothing."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.conformance import models

_PRINT_ERROR = """
import weightbook as wb
try:
    wb.cluster_weights(model, 4)
except ValueError as error:
    print(error)
"""


class ErrorsTest(helpers.TestCase):
    @parameterized.parameters(1, 0, -4, 65537, 4.0, "4", None, True)
    def test_cluster_count(self, count):
        with self.assertRaisesRegex(ValueError, "number_of_clusters must be an integer from 2"):
            wb.cluster_weights(models.mlp(), count)

    @parameterized.parameters(
        ({"preserve_sparsity": True}, "number_of_clusters must be at least 3"),
        ({"per_channel": True}, "Unknown option 'per_channel'. Did you mean cluster_per_channel"),
        ({"cluster_centroids_init": "best"}, "cluster_centroids_init must be one of OPTIMAL"),
        ({"cluster_gradient_aggregation": 1}, "cluster_gradient_aggregation must be one of SUM"),
        ({"cluster_per_channel": "no"}, "cluster_per_channel must be True or False"),
        ({"in_place": "no"}, "in_place must be True or False"),
        ({"min_size": -1}, "min_size must be an integer of at least 0"),
        ({"overrides": ["out"]}, "overrides must be a dict"),
        ({"overrides": {"out": 8}}, r"overrides\['out'\] must be a dict"),
        ({"overrides": {"out": {"k": 8}}}, r"overrides\['out'\]: Unknown option 'k'"),
        ({"overrides": {int: {}}}, "pattern or a layer type"),
        ({"overrides": {"hiden": None}}, "'hiden' matches no weight.*hidden/kernel"),
        ({"overrides": {layers.Conv2D: {}}}, "Conv2D matches no weight"),
    )
    def test_options(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            wb.cluster_weights(models.mlp(), 2, **options)

    def test_the_wrapper_checks_its_options_too(self):
        with self.assertRaisesRegex(ValueError, "Did you mean preserve_sparsity"):
            wb.clustering.ClusterWeights(layers.Dense(2), 4, preserve_sparsety=True)
        with self.assertRaisesRegex(ValueError, "layer must be a Keras model or layer"):
            wb.clustering.ClusterWeights("dense", 4)

    def test_not_a_model(self):
        for function in wb.strip_clustering, wb.clustering.codebooks, wb.clustering.report:
            with self.assertRaisesRegex(
                ValueError, "model must be a Keras model or layer; got str"
            ):
                function("model.keras")
        with self.assertRaisesRegex(ValueError, "to_cluster must be a Keras model"):
            wb.cluster_weights([layers.Dense(2), 3], 4)

    @parameterized.product(value=[np.nan, -np.inf], key=["out/kernel", "out/bias"])
    def test_weights_that_are_not_finite(self, value, key):
        model = models.mlp()
        variable = helpers.by_key(model)[key]
        variable.assign(np.where(np.arange(3) == 1, value, variable))
        with self.assertRaisesRegex(ValueError, f"{key} holds NaN or infinite"):
            wb.cluster_weights(model, 4, in_place=True)
        self.assertEmpty(wb.clustering.codebooks(model))

    def test_already_clustered(self):
        clustered = wb.cluster_weights(models.mlp(), 4)
        with self.assertRaisesRegex(ValueError, "mlp is already clustered.*strip_clustering"):
            wb.cluster_weights(clustered, 4)
        with self.assertWarnsRegex(UserWarning, "No weight of sequential.* was clustered"):
            wb.cluster_weights(helpers.sequential((6,), clustered), 4)

    def test_already_clustered_in_place(self):
        source = models.mlp()
        wb.cluster_weights(source, 4, in_place=True)
        with self.assertRaisesRegex(ValueError, "hidden/kernel of mlp is already clustered"):
            wb.cluster_weights(source, 4, in_place=True)

    def test_a_weight_that_cannot_be_clustered(self):
        layer = layers.Layer()
        layer.add_weight(shape=(2, 2), dtype="int32", name="table")
        layer.build(None)
        with self.assertRaisesRegex(ValueError, "table cannot be changed.*not floating-point"):
            wb.cluster_weights(layer, 4, overrides={"table": {}})

    def test_a_newer_format(self):
        clustered = wb.cluster_weights(models.mlp(), 4)
        with self.assertRaisesRegex(ValueError, "format 6.*Upgrade weightbook"):
            type(clustered).from_config(clustered.get_config() | {"format_version": 6})

    def test_keras_2(self):
        script = "import tf_keras\nmodel = tf_keras.Sequential([tf_keras.layers.Dense(2)])"
        self.assertIn("made with Keras 2", helpers.python("-c", script + _PRINT_ERROR).stdout)

    def test_another_backend(self):
        with (
            mock.patch.object(keras.config, "backend", return_value="jax"),
            self.assertRaisesRegex(ValueError, "running on jax.*KERAS_BACKEND=tensorflow"),
        ):
            wb.cluster_weights(models.mlp(), 4)


if __name__ == "__main__":
    tf.test.main()
