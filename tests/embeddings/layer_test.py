"""Lookups, combiners, initial rows, admission and eviction."""

import gc
import itertools

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import DynamicEmbedding, DynamicEmbeddingOptimizer
from weightbook.embeddings._layers.dynamic import table_of
from weightbook.embeddings._table import hashing as _keys

TEXTS = [b"", b"a", b"a\0", "é".encode(), b"\xff\xfe", b"x" * 1000]


def sgd():
    return DynamicEmbeddingOptimizer(keras.optimizers.SGD(1.0))


class LookupTest(support.TestCase):
    @parameterized.named_parameters(("integers", list(support.EXTREMES)), ("strings", TEXTS))
    def test_any_key_grows_in_training_only(self, keys):
        layer = DynamicEmbedding(3, shards=2)
        before = layer(keys, training=True)
        self.assertEqual(layer.size(), 0)
        self.assertLen(np.unique(before, axis=0), len(keys))
        support.step(layer, sgd(), keys)
        self.assertEqual(layer.items()[0].tolist(), sorted(keys))
        self.assertAllClose(layer(keys), before - 1)

    def test_an_unseen_key_has_one_value(self):
        keys = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 1001)
        for initializer in "random_uniform", "random_normal":
            rows = DynamicEmbedding(5, initializer=initializer)(keys).numpy()
            other = DynamicEmbedding(5, initializer=initializer, shards=7)
            other.assign(keys[:10], np.ones((10, 5)))
            self.assertAllEqual(tf.function(other)(keys[::-1])[:-10], rows[::-1][:-10])
            self.assertAllEqual(other(keys[500]), rows[500])

    def test_hashes_are_splitmix64(self):
        expected = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]  # Its first outputs for the seed 0.
        keys = tf.constant([0, 0x9E3779B97F4A7C15 - 2**64], tf.int64)
        self.assertEqual(_keys.mixed(keys).numpy().tolist(), expected)
        counts = np.bincount(_keys.shard_of(np.arange(8000) * 2**32, 8))
        self.assertBetween(counts.min(), 900, 1000)

    @parameterized.parameters(
        (keras.initializers.RandomUniform(-1, 3),),
        (keras.initializers.RandomNormal(1, 2, seed=3),),
        (keras.initializers.TruncatedNormal(1, 2),),
        (keras.initializers.Constant(0.25),),
    )
    def test_initial_rows_follow_the_initializer(self, initializer):
        rows = DynamicEmbedding(8, initializer=initializer)(np.arange(20000)).numpy()
        levels = np.linspace(0.01, 0.99, 21)
        expected = np.quantile(initializer((400000,)), levels)
        self.assertAllClose(np.quantile(rows, levels), expected, atol=0.05 * rows.std())
        if rows.std():
            neighbours = np.concatenate([rows[1:], rows[:-1]], 1)
            self.assertAllClose(np.corrcoef(neighbours.T), np.eye(16), atol=0.04)

    def test_the_seed_changes_the_rows(self):
        first, second = (
            DynamicEmbedding(4, initializer=keras.initializers.RandomUniform(seed=seed))([0, 1, 2])
            for seed in (1, 2)
        )
        self.assertEmpty(np.intersect1d(first, second))

    @parameterized.parameters(itertools.product([None, "sum", "mean", "sqrtn"], [False, True]))
    def test_combiners(self, combiner, weighted):
        bags, weights = [[3, 1, 3], [], [7], [2, 9]], [[0.5, 2.0, 1.0], [], [3.0], [1.0, 0.25]]
        table, layer = helpers.normal(10, 4), DynamicEmbedding(4, combiner=combiner)
        layer.assign(np.arange(10), table)
        expected = []
        for bag, factors in zip(bags, weights, strict=True):
            factors = np.array(factors) if weighted else np.ones(len(bag))
            rows = table[np.array(bag, int)] * factors[:, None]
            divisor = {"mean": factors.sum(), "sqrtn": np.linalg.norm(factors)}.get(combiner) or 1
            padded = np.pad(rows, [(0, 3 - len(bag)), (0, 0)])
            expected.append(rows.sum(0) / divisor if combiner else padded)

        ragged = tf.ragged.constant(bags, tf.int64), tf.ragged.constant(weights)
        forms = [ragged, [x.to_sparse() for x in ragged]]
        if weighted:  # A weight of 0 pads a dense batch.
            forms.append([x.to_tensor() for x in ragged])
        for (ids, factors), call in itertools.product(forms, [layer, tf.function(layer)]):
            result = call(ids, weights=factors if weighted else None)
            result = result.to_tensor() if isinstance(result, tf.RaggedTensor) else result
            self.assertAllClose(result, np.array(expected))

    def test_ragged_batches_fit_in_a_functional_model(self):
        inputs = keras.Input((None,), dtype="string", ragged=True)
        layer = DynamicEmbedding(1, combiner="sqrtn")
        model = keras.Model(inputs, layer(inputs))
        model.compile(DynamicEmbeddingOptimizer(keras.optimizers.SGD(0.5)), "mse")
        x, y = tf.ragged.constant([["a", "b"], [], ["c"]]), np.array([[1.0], [0.0], [-2.0]])
        model.fit(tf.data.Dataset.from_tensors((x, y)).repeat(40), verbose=0)
        self.assertAllClose(model(x), y, atol=1e-4)
        model.predict(tf.ragged.constant([["new"]]), verbose=0)
        self.assertEqual(layer.items()[0].tolist(), [b"a", b"b", b"c"])

    def test_a_sequential_without_an_input_keeps_large_ids_apart(self):
        layer = DynamicEmbedding(2)
        model = keras.Sequential([layer, keras.layers.Dense(1)])
        model.compile(sgd(), "mse")
        model.fit(np.array([2**60, 2**60 + 1]), np.ones(2), verbose=0)
        self.assertEqual(layer.items()[0].tolist(), [2**60, 2**60 + 1])
        self.assertAllEqual(self.reloaded(model)(np.array([2**60])), model(np.array([2**60])))

    def test_empty_batches(self):
        layer = DynamicEmbedding(2, max_size=3, admit_after=2)
        support.step(layer, sgd(), np.zeros((0, 3), int))
        layer.assign([], np.zeros((0, 2)))
        layer.remove([])
        self.assertEqual([x.shape for x in layer.items()], [(0,), (0, 2)])

    def test_assign_and_remove_act_as_on_a_dict(self):
        rng, layer, expected = np.random.default_rng(0), DynamicEmbedding(2), {}
        for _ in range(60):
            keys = rng.integers(-40, 40, rng.integers(1, 30)) * 2**32
            if rng.random() < 0.6:
                values = rng.normal(size=(len(keys), 2)).astype("float32")
                layer.assign(keys, values)
                expected |= zip(keys.tolist(), values.tolist(), strict=True)
            else:
                layer.remove(keys)
                expected = {key: row for key, row in expected.items() if key not in keys}
            keys, values = layer.items()
            self.assertEqual(dict(zip(keys.tolist(), values.tolist(), strict=True)), expected)
            self.assertAllEqual(layer(keys), values)

    def test_a_dropped_table_frees_its_rows(self):
        layer = DynamicEmbedding(2)
        handle = tf.identity(table_of(layer).rows.columns["values"].handle)
        self.assertTrue(tf.raw_ops.VarIsInitializedOp(resource=handle))
        del layer
        gc.collect()
        self.assertFalse(tf.raw_ops.VarIsInitializedOp(resource=handle))

    @parameterized.parameters(
        ({"shards": 0}, "shards must be"),
        ({"combiner": "max"}, "'sqrtn'"),
        ({"eviction": "lru"}, "'age'"),
        ({"max_size": 2.5}, "max_size must be"),
        ({"key_dtype": "float32"}, "'string'"),
        ({"initializer": "glorot_uniform"}, "Use RandomUniform"),
        ({"dtype": "float16"}, "'float32'"),
    )
    def test_bad_options(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            DynamicEmbedding(2, **options)

    def test_bad_calls_change_nothing(self):
        layer = DynamicEmbedding(2, combiner="sum")
        layer.assign([1], [[1, 2]])
        ragged = tf.ragged.constant([[1, 2], [3]])
        for call, message in (
            (lambda: layer(np.ones((2, 2))), "integers or strings"),
            (lambda: layer(keras.Input((2,))), "dtype='int64'"),
            (lambda: layer([["a"]]), "has int64 keys"),
            (lambda: layer([[2**70]]), "64 bits"),
            (lambda: layer(3), "single id"),
            (lambda: layer([[1, 2]], weights=np.ones((1, 3))), "same kind and shape"),
            (lambda: layer(ragged, weights=tf.ragged.constant([[1.0], [1, 1]])), "same kind"),
            (lambda: layer.assign([1], [[1, 2, 3]]), r"shape \(1, 2\)"),
            (lambda: layer.assign(["a"], [[1, 2]]), "has int64 keys"),
            (lambda: layer.remove([1.0]), "integers or strings"),
            (lambda: layer.items("momentum"), "no slot"),
            (tf.function(lambda: layer.remove([1]), autograph=False), "outside tf.function"),
        ):
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                call()
        self.assertAllEqual(layer.items()[1], [[1, 2]])


class UsageTest(support.TestCase):
    def test_a_key_is_admitted_in_its_nth_step(self):
        layer, optimizer = DynamicEmbedding(1, admit_after=3, initializer="zeros"), sgd()
        for ids, admitted in ([1, 1, 1, 2], []), ([1, 2, 3], []), ([1, 3], [1]), ([2, 1], [1, 2]):
            support.step(layer, optimizer, ids)
            self.assertEqual(layer.items()[0].tolist(), admitted)
        self.assertAllEqual(layer([1, 2, 3]), [[-2], [-1], [0]])

    @parameterized.parameters(("age", 1), ("frequency", 1), ("frequency", 2))
    def test_eviction_drops_the_lowest(self, eviction, admit_after):
        layer = DynamicEmbedding(
            1, max_size=64, eviction=eviction, admit_after=admit_after, initializer="zeros"
        )
        optimizer, rng, usage, evictions = sgd(), np.random.default_rng(0), {}, 0
        step = tf.function(lambda ids: support.step(layer, optimizer, ids), autograph=False)
        for number in range(60):
            ids = rng.zipf(1.1, 24) % 150
            step(tf.constant(ids))
            for key in set(ids.tolist()):
                count, _, moved = usage.get(key, (0, 0, 0))
                moved += (ids == key).sum() * (count + 1 >= admit_after)
                usage[key] = count + 1, number, moved
            admitted = {key for key, (count, *_) in usage.items() if count >= admit_after}
            keys, values = layer.items()
            self.assertContainsSubset(keys.tolist(), admitted)
            self.assertLen(keys, 62 if len(admitted) > 64 else len(admitted))
            # An evicted key starts again, with its first row.
            self.assertAllEqual(values[:, 0], [-usage[key][2] for key in keys])
            rank = {key: usage[key][:2][:: -1 if eviction == "age" else 1] for key in admitted}
            for key in admitted - set(keys.tolist()):
                self.assertLessEqual(rank[key], min(rank[kept] for kept in keys))
                evictions += bool(usage.pop(key))
        self.assertGreater(evictions, 20)

    def test_the_keys_that_wait_are_limited_too(self):
        layer = DynamicEmbedding(1, max_size=2, admit_after=2)
        support.step(layer, sgd(), np.arange(100))
        self.assertEqual(table_of(layer).stores["waiting"].size(), 8)


if __name__ == "__main__":
    absltest.main()
