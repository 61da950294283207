"""Models that bring their own code: copying them, and their training methods."""

import dataclasses
import os

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.conformance import models
from tests.helpers import normal, sequential, train
from weightbook.clustering import codebooks


@dataclasses.dataclass
class Holder:
    layer: keras.Layer


class Indirect(keras.Model):
    """Has no config, and reaches one layer in every way but the plain one."""

    def __init__(self, dense):
        super().__init__()
        self.parts = {"dense": (dense,)}
        self.holder, self.method = Holder(dense), dense.__call__
        self.closure = lambda x, layer=dense: layer(x) + x @ dense.kernel
        self.traced = tf.function(self.through_self)
        self.scale = tf.Variable(2.0, trainable=False)

    def through_self(self, x):
        return self.parts["dense"][0](x)

    def call(self, x):
        ways = self.holder.layer, self.method, self.closure, self.traced
        return sum(way(x) for way in ways) * self.scale


class Backbone(keras.Model):
    """A functional subclass, as keras-hub's models are."""

    def __init__(self):
        dense, x = layers.Dense(8), keras.Input((6,))
        features = dense(x)
        super().__init__(x, layers.Dense(3)(features))
        self.dense, self.features = dense, {"low": features}


def uncopyable():
    dense = layers.Dense(6, name="dense")

    class Transposed(layers.Layer):
        def call(self, x):
            return x @ tf.transpose(dense.kernel)

    return sequential((6,), dense, Transposed())


class CopyTest(helpers.TestCase):
    def test_every_path_to_a_layer_leads_to_its_copy(self):
        dense, x = layers.Dense(5, use_bias=False), normal(4, 6)
        dense(x)
        source = Indirect(dense)
        expected = source(x)
        clustered = wb.cluster_weights(source, 3)
        train(clustered, x)
        self.assertAllEqual(source(x), expected)
        source.scale.assign(0.0)
        expected = 10 * x @ codebooks(clustered)["parts/dense/0/kernel"].dense()
        self.assertAllClose(clustered(x), expected, atol=1e-4)
        self.assertAllClose(wb.strip_clustering(clustered)(x), expected, atol=1e-4)

    def test_attributes_that_look_like_those_of_keras(self):
        class Decoder(keras.Layer):
            def build(self, input_shape):
                self._self_attention, self.history = layers.Dense(6), 2.0
                self._self_attention.build(input_shape)

            def call(self, x):
                return self._self_attention(x) * self.history

        source, x = sequential((6,), Decoder(name="decoder")), normal(4, 6)
        clustered = wb.cluster_weights(source, 36)
        self.assertEqual(list(codebooks(clustered)), ["decoder/self_attention/kernel"])
        self.assertAllClose(clustered(x), source(x))

    def test_a_functional_subclass(self):
        stripped, x = wb.strip_clustering(wb.cluster_weights(Backbone(), 3)), normal(4, 6)
        self.assertIs(type(stripped), Backbone)
        self.assertIs(stripped.dense, stripped.layers[1])
        features = keras.Model(stripped.input, stripped.features["low"])
        self.assertAllClose(features(x), stripped.dense(x))

    def test_preprocessing_and_recurrent_state(self):
        text = layers.TextVectorization(output_sequence_length=3)
        text.adapt(["a b c", "c d"])
        normalization = layers.Normalization()
        normalization.adapt(normal(9, 3, 4) * 3)
        stack = text, layers.Embedding(9, 4), normalization, layers.GRU(4, stateful=True)
        source = keras.Sequential([keras.Input((1,), 2, "string"), *stack])
        x = tf.constant([["a d"], ["c c b"]])
        source(x)
        clustered = wb.cluster_weights(source, 256)
        self.assertAllClose([clustered(x), clustered(x)], [source(x), source(x)])

    def test_sparse_inputs(self):
        x = keras.Input((6,), sparse=True)
        source = keras.Model(x, layers.Dense(3)(x))
        batch = tf.sparse.from_dense(normal(2, 6))
        stripped = wb.strip_clustering(wb.cluster_weights(source, 18))
        self.assertTrue(stripped.input.sparse)
        self.assertAllClose(stripped(batch), source(batch))

    def test_a_trained_source_keeps_its_optimizer_to_itself(self):
        source, x = models.BY_NAME["mlp"].build()
        source.compile("adam", "mse", metrics=["mae"])
        source.fit(x, normal(12, 3), validation_split=0.25, verbose=0)
        clustered = wb.cluster_weights(source, 4)
        for model in clustered, clustered.layer, wb.strip_clustering(clustered):
            self.assertFalse(model.compiled)
            self.assertFalse(hasattr(model, "optimizer"))

    def test_an_uncopyable_model_is_clustered_and_stripped_in_place(self):
        source, x = uncopyable(), normal(4, 6)
        with self.assertRaisesRegex(ValueError, "Transposed.call.*in_place=True"):
            wb.cluster_weights(source, 3)
        clustered = wb.cluster_weights(source, 3, in_place=True)
        train(clustered, x)
        kernel, bias = codebooks(clustered)["dense/kernel"].dense(), source.weights[1].numpy()
        self.assertAllClose(clustered(x), (x @ kernel + bias) @ kernel.T, atol=1e-5)
        expected = clustered(x)
        self.assertIs(wb.strip_clustering(clustered), source)
        self.assertAllClose(source(x), expected)
        self.assertAllEqual(source.weights[0], kernel)
        self.assertNotIn("call", vars(source))

    def test_a_function_that_uses_a_global_layer(self):
        scope = {"dense": layers.Dense(6), "Lambda": layers.Lambda}
        tied = eval("Lambda(lambda x: x @ dense.kernel)", scope)
        with self.assertRaisesRegex(ValueError, "the global `dense`.*in_place=True"):
            wb.cluster_weights(sequential((6,), scope["dense"], tied), 3)

    def test_a_saved_graph_is_left_alone(self):
        path = os.path.join(self.get_temp_dir(), "saved")
        models.mlp().export(path, verbose=False)
        source = sequential((6,), layers.TFSMLayer(path), layers.Dense(4, name="head"))
        with self.assertRaisesRegex(ValueError, "in_place=True"):
            wb.cluster_weights(source, 3)
        clustered = wb.cluster_weights(source, 3, in_place=True)
        self.assertEqual(list(codebooks(clustered)), ["head/kernel"])

    def test_in_place_shares_the_variables(self):
        source, x = models.BY_NAME["traced"].build()
        expected = wb.cluster_weights(source, 3)(x)
        clustered = wb.cluster_weights(source, 3, in_place=True)
        self.assertIs(clustered.weights[-1], source.weights[0])
        self.assertAllEqual(clustered(x), expected)
        self.assertAllEqual(wb.strip_clustering(clustered)(x), expected)


@models.register
class OwnStep(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.tracker = layers.Dense(3), keras.metrics.Mean(name="error")

    def call(self, x):
        return self.dense(x)

    def project(self, x):
        return x @ self.dense.kernel

    def error(self, x, y):
        return tf.reduce_mean(tf.square(self(x, training=True) - y))

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.error(*data)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {metric.name: metric.result() for metric in self.metrics}


@models.register
class OwnMetrics(OwnStep):
    @property
    def metrics(self):
        return [self.tracker]


class OwnLoss(models.Subclassed):
    def compile(self, factor):
        super().compile("sgd", "mse")
        self.factor = factor

    def compute_loss(self, x, y, y_pred, sample_weight):
        return self.factor * super().compute_loss(x, y, y_pred, sample_weight)


class NoCall(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = models.mlp(), sequential((3,), layers.Dense(6))

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self.decoder(self.encoder(x)) - x))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"error": loss}


class OwnMethodsTest(helpers.TestCase):
    @parameterized.parameters(OwnStep, OwnMetrics)
    def test_train_step_trains_the_centroids(self, cls):
        source, x, y = cls(), normal(8, 6), normal(8, 3)
        source(x)
        clustered = self.reloaded(wb.cluster_weights(source, 3))
        clustered.compile(keras.optimizers.SGD(0.1))
        history = clustered.fit(x, y, epochs=3, verbose=0).history
        stock = wb.cluster_weights(sequential((6,), source.dense), 3)
        stock.compile(keras.optimizers.SGD(0.1), "mse")
        self.assertAllClose(history["error"], stock.fit(x, y, epochs=3, verbose=0).history["loss"])
        self.assertAllClose(clustered(x), stock(x))
        self.assertEqual("loss" in history, cls is OwnStep)
        self.assertAllClose(clustered.project(x), x @ codebooks(clustered)["dense/kernel"].dense())

    def test_compile_and_compute_loss(self):
        source, x, y = OwnLoss(), normal(8, 6), normal(8, 3)
        source(x)
        clustered = wb.cluster_weights(source, 3)
        clustered.compile(factor=7)
        expected = 7 * np.mean(np.square(clustered(x) - y))
        self.assertAllClose(clustered.train_on_batch(x, y), expected, rtol=1e-5)

    def test_a_model_with_no_call(self):
        clustered, x = wb.cluster_weights(NoCall(), 3), normal(8, 6)
        stripped, before = wb.strip_clustering(clustered), codebooks(clustered)
        clustered.compile("sgd")
        expected = np.mean(np.square(stripped.decoder(stripped.encoder(x)) - x))
        self.assertAllClose(clustered.fit(x, verbose=0).history["error"], [expected])
        for key, book in codebooks(clustered).items():
            self.assertNotAllClose(book.centroids, before[key].centroids)


if __name__ == "__main__":
    tf.test.main()
