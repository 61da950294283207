"""Stored tables still open. Add a folder for a new version; never edit one."""

import pathlib

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest

import weightbook as wb
from tests.embeddings import support
from weightbook.embeddings import DynamicEmbedding, DynamicEmbeddingOptimizer

FOLDER = pathlib.Path(__file__).with_name("tables_v1")
# The last of each are keys that the tables have never seen.
X = {
    "ids": tf.constant([-(2**63), 0, 2**32, 0, 2**32, 7, 8], tf.int64),
    "words": tf.constant(["a", "", "é", "a", "b", "waits", "unseen"]),
}


def model(shards):
    inputs = {name: keras.Input((), dtype=x.dtype.name, name=name) for name, x in X.items()}
    normal = keras.initializers.TruncatedNormal(seed=5)
    ids = DynamicEmbedding(2, shards=shards, initializer=normal, name="by_id")
    words = DynamicEmbedding(2, shards=shards, admit_after=2, max_size=4, name="by_word")
    built = keras.Model(inputs, ids(inputs["ids"]) + words(inputs["words"]), name="stored")
    built.compile(DynamicEmbeddingOptimizer(keras.optimizers.Adam(0.1)), "mse", run_eagerly=True)
    return built


def train(model, count):
    model.train_on_batch({name: x[:count] for name, x in X.items()}, np.ones((count, 2)))
    return model


class TablesV1Test(support.TestCase):
    def setUp(self):
        super().setUp()
        self.expected = np.load(FOLDER / "expected.npz")

    def check(self, loaded):
        self.assertAllClose(loaded(X), self.expected["outputs"])
        self.assertEqual(
            loaded.get_layer("by_word").items()[0].tolist(), [b"", b"a", b"b", "é".encode()]
        )
        # This step needs the slots and all the counters.
        self.assertAllClose(train(loaded, 6)(X), self.expected["after_a_step"])

    def test_checkpoint(self):
        tf.train.Checkpoint(model=(loaded := model(3))).read(str(FOLDER / "ckpt"))
        self.check(loaded)

    def test_keras_file(self):
        self.check(keras.saving.load_model(FOLDER / "model.keras"))

    def test_weights(self):
        (loaded := model(1)).set_weights(list(np.load(FOLDER / "weights.npz").values()))
        self.assertAllClose(loaded(X), self.expected["outputs"])

    def test_clustered(self):
        loaded = wb.export.load_packed(FOLDER / "clustered.safetensors")
        self.assertAllClose(loaded(X), self.expected["outputs"])


def half_model():
    """The model of version 2 of the shards, and of version 1 of the deltas."""
    ids, words = (keras.Input((), dtype=x.dtype.name, name=name) for name, x in X.items())
    by_id = DynamicEmbedding(
        2, shards=2, row_dtype="bfloat16", padding_id=7, max_age=9, name="by_id"
    )
    by_word = DynamicEmbedding(2, row_dtype="float16", name="by_word")
    outputs = keras.layers.Dense(2, name="last")(by_id(ids) + by_word(words))
    built = keras.Model({"ids": ids, "words": words}, outputs, name="stored")
    built.compile(DynamicEmbeddingOptimizer(keras.optimizers.Adam(0.1)), "mse", run_eagerly=True)
    return built


class TablesV2Test(support.TestCase):
    folder = FOLDER.with_name("tables_v2")

    def test_each_file_and_the_delta_that_follows_it(self):
        expected = np.load(self.folder / "expected.npz")
        restored, from_delta = half_model(), half_model()
        tf.train.Checkpoint(model=restored).read(str(self.folder / "ckpt")).expect_partial()
        wb.embeddings.apply_delta(from_delta, self.folder / "0.delta")
        load = keras.saving.load_model
        loaded = load(self.folder / "model.keras"), load(self.folder / "clustered.keras")
        for each in restored, from_delta, *loaded:
            self.assertAllClose(each(X), expected["before"])
            wb.embeddings.apply_delta(each, self.folder / "1.delta")
            self.assertAllClose(each(X), expected["after"])


def rowwise_model():
    """The model of version 3 of the shards, and of version 2 of deltas and clustered tables."""
    ids, words = (keras.Input((), dtype=x.dtype.name, name=name) for name, x in X.items())
    by_word = DynamicEmbedding(32, name="by_word")
    rows = DynamicEmbedding(32, shards=2)(ids) + by_word(words)
    outputs = [keras.layers.Dense(2, name="last")(rows), by_word.top_k(rows, 1)[1]]
    built = keras.Model({"ids": ids, "words": words}, outputs, name="stored")
    optimizer = DynamicEmbeddingOptimizer("sgd", wb.embeddings.RowwiseAdagrad(0.1))
    return built, optimizer


def step(model, optimizer):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(X)[0][:5] ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


class TablesV3Test(support.TestCase):
    folder = FOLDER.with_name("tables_v3")

    def check(self, model, moment):
        expected, (outputs, words) = np.load(self.folder / "expected.npz"), model(X)
        self.assertAllClose(outputs, expected[moment], rtol=1e-5)
        self.assertAllEqual(words, expected[f"{moment}_words"].astype(object))

    def test_a_checkpoint_trains_on_and_deltas_follow(self):
        (restored, optimizer), (from_delta, _) = rowwise_model(), rowwise_model()
        tf.train.Checkpoint(model=restored).read(str(self.folder / "ckpt")).expect_partial()
        wb.embeddings.apply_delta(from_delta, self.folder / "0.delta")
        for each in restored, from_delta:
            self.check(each, "before")
        step(restored, optimizer)
        wb.embeddings.apply_delta(from_delta, self.folder / "1.delta")
        for each in restored, from_delta:
            self.check(each, "after")

    def test_clustered_tables_with_scales_and_strings(self):
        self.check(loaded := keras.saving.load_model(self.folder / "clustered.keras"), "clustered")
        self.assertTrue(loaded.get_layer("by_word").get_config()["row_scales"])
        loaded.set_weights([np.zeros_like(weight) for weight in loaded.get_weights()])
        tf.train.Checkpoint(model=loaded).read(str(self.folder / "clustered"))
        self.check(loaded, "clustered")


if __name__ == "__main__":
    absltest.main()
