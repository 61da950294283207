"""A small recommender with two tables, and what else the tests of tables share."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from tests import helpers
from weightbook.embeddings import DynamicEmbedding, DynamicEmbeddingOptimizer
from weightbook.embeddings._storage import schema

# The last key is the one whose gradient has the index 0.
EXTREMES = np.array([-(2**63), 2**63 - 1, -1, 0, 1, 2**32, -(2**32), 0x5DEECE66D1B54A33])
# Small enough that a few of the batches below meet both admission and eviction.
LIMITS = {"admit_after": 2, "max_size": 12, "eviction": "frequency"}


@keras.saving.register_keras_serializable("tests")
class Recommender(keras.Model):
    """Has no `build`, calls a Dense before any table, and keeps most layers in containers."""

    def __init__(self, options=None, **kwargs):
        super().__init__(**kwargs)
        self.options = dict(options or {})
        self.first = keras.layers.Dense(4)
        self.tables = {n: DynamicEmbedding(4, name=n, **self.options) for n in ("user", "word")}
        self.stack = [keras.layers.Dense(3, "tanh"), keras.layers.Dense(1)]

    def call(self, x):
        y = self.first(x["age"]) + self.tables["user"](x["user"]) * self.tables["word"](x["word"])
        y += self.tables["user"](x["friend"])
        return self.stack[1](self.stack[0](y))

    def get_config(self):
        return {"options": dict(self.options)}


SIGNATURE = [
    {
        "age": tf.TensorSpec([None, 1]),
        "user": tf.TensorSpec([None], tf.int64),
        "friend": tf.TensorSpec([None], tf.int64),
        "word": tf.TensorSpec([None], tf.string),
    }
]


def batch(count=24, seed=0):
    rng = np.random.default_rng(seed)
    pool = np.concatenate([EXTREMES, np.arange(2, 30) * 2**32])
    words = np.array([f"wörd {i}\0".encode()[: 2 * i] for i in range(12)], object)
    x = {"user": rng.choice(pool, count), "friend": rng.choice(pool, count)}
    x |= {"word": rng.choice(words, count), "age": helpers.normal(count, 1, seed=seed)}
    return {name: tf.constant(values) for name, values in x.items()}, helpers.normal(
        count, 1, seed=seed + 1
    )


def recommender(optimizer=None, eager=True, **options):
    model = Recommender(options)
    optimizer = DynamicEmbeddingOptimizer(optimizer or keras.optimizers.Adam(0.05))
    model.compile(optimizer, "mse", run_eagerly=eager)
    return model


def ranker(names, width=4, **options):
    """A functional model that adds up the rows of a table for each name."""
    inputs = [keras.Input((), dtype="int64") for _ in names]
    tables = [DynamicEmbedding(width, name=name, **options) for name in names]
    rows = [table(ids) for table, ids in zip(tables, inputs, strict=True)]
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Add()([*rows, rows[0]])))
    return compiled(model)


def ids_for(names, seed=0, count=16):
    return list(np.random.default_rng(seed).integers(-20, 20, (len(names), count)))


def compiled(model):
    model.compile(DynamicEmbeddingOptimizer("adam"), "mse", run_eagerly=True)
    return model


def sgd():
    """An optimizer whose step subtracts exactly the gradient."""
    return DynamicEmbeddingOptimizer(keras.optimizers.SGD(1.0))


def small_chunks():
    """Makes a small table take several chunks."""
    return mock.patch.object(schema.Header, "chunk_size", 64)


def trained(steps=3, **options):
    return train(recommender(**options), range(steps))


def train(model, seeds):
    for seed in seeds:
        model.train_on_batch(*batch(seed=seed))
    return model


def step(layer, optimizer, ids, gradient=None):
    """One step in which the gradient of the rows is given."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(ids) * (1.0 if gradient is None else gradient))
    optimizer.apply(tape.gradient(loss, layer.trainable_variables), layer.trainable_variables)


class TestCase(helpers.TestCase):
    def assertSameTable(self, first, second, slots=(), tolerance=0):
        for slot in None, *slots:
            (keys, values), (other_keys, other_values) = first.items(slot), second.items(slot)
            self.assertEqual(keys.tolist(), other_keys.tolist())
            self.assertAllClose(values, other_values, rtol=tolerance, atol=tolerance)

    def assertTopK(self, layer, queries, k, keys):
        """`keys` are all that the layer holds."""
        expected = queries @ layer(keys).numpy().T
        scores, found = layer.top_k(queries, k)
        self.assertAllClose(scores, -np.sort(-expected)[..., :k], atol=1e-5)
        self.assertAllClose(np.einsum("...w,...kw->...k", queries, layer(found)), scores, atol=1e-5)
        for row in found.numpy().reshape(-1, k):
            self.assertLen(set(row) & set(keys), k)

    def assertSameModel(self, first, second, slots=("momentum", "velocity"), tolerance=0):
        for name, table in first.tables.items():
            self.assertGreater(table.size(), 0)
            self.assertSameTable(table, second.tables[name], slots, tolerance)
        x, _ = batch(seed=99)
        self.assertAllClose(first(x), second(x), rtol=tolerance, atol=tolerance)
