"""`DynamicEmbedding`: lookups, combiners, and its methods."""

import gc
import itertools
import weakref

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import weightbook as wb
from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import DynamicEmbedding, DynamicEmbeddingOptimizer
from weightbook.embeddings._layers.dynamic import table_of

TEXTS = [b"", b"a", b"a\0", "é".encode(), b"\xff\xfe", b"x" * 1000]


class DynamicEmbeddingTest(support.TestCase):
    @parameterized.named_parameters(("integers", list(support.EXTREMES)), ("strings", TEXTS))
    @helpers.quick
    def test_any_key_gets_a_row_from_a_step_and_not_from_a_lookup(self, keys):
        layer = DynamicEmbedding(3, shards=2)
        before = layer(keys, training=True)
        self.assertEqual(layer.size(), 0)
        self.assertLen(np.unique(before, axis=0), len(keys))
        support.step(layer, support.sgd(), keys)
        self.assertEqual(layer.items()[0].tolist(), sorted(keys))
        self.assertAllClose(layer(keys), before - 1)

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
        model.compile(support.sgd(), "mse")
        model.fit(np.array([2**60, 2**60 + 1]), np.ones(2), verbose=0)
        self.assertEqual(layer.items()[0].tolist(), [2**60, 2**60 + 1])
        self.assertAllEqual(self.reloaded(model)(np.array([2**60])), model(np.array([2**60])))

    def test_empty_batches(self):
        layer = DynamicEmbedding(2, max_size=3, admit_after=2)
        support.step(layer, support.sgd(), np.zeros((0, 3), int))
        layer.assign([], np.zeros((0, 2)))
        layer.remove([])
        self.assertEqual([x.shape for x in layer.items()], [(0,), (0, 2)])

    @helpers.quick
    def test_assign_and_remove_behave_like_a_dict(self):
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

    @helpers.quick
    def test_a_graph_reads_the_size_when_it_runs_and_refuses_to_copy_the_table(self):
        layer = DynamicEmbedding(1)
        size = tf.function(layer.size)
        for count in 2, 5:
            layer.assign(np.arange(count), np.ones((count, 1)))
            self.assertEqual(size(), count)
        for method in layer.items, layer.get_weights, lambda: wb.embeddings.cluster_table(layer):
            with self.assertRaisesRegex(ValueError, "outside tf.function"):
                tf.function(method, autograph=False)()

    @parameterized.parameters(False, True)
    @helpers.quick
    def test_ids_that_a_cast_would_change_are_refused(self, eager):
        def keys_after_fit(ids, dtype="int64"):
            layer = DynamicEmbedding(1)
            inputs = [keras.Input((), dtype=dtype), keras.Input((1,), dtype="int32")]
            model = keras.Model(inputs, layer(inputs[0] + 0) * keras.ops.cast(inputs[1], "float32"))
            model.compile(support.sgd(), "mse", run_eagerly=eager)
            try:  # The second input holds no ids, so it may be rounded as ever.
                model.fit([ids, np.full((2, 1), 1.5)], np.ones(2), verbose=0)
            except (ValueError, tf.errors.InvalidArgumentError) as error:
                self.assertIn(f"The ids for the {dtype} input", str(error))
            return layer.items()[0].tolist()

        self.assertEqual(keys_after_fit(np.array([3.0, 2**24 - 1])), [3, 2**24 - 1])
        self.assertEmpty(keys_after_fit(np.array([3.0, 2**24 + 1])))
        self.assertEmpty(keys_after_fit(np.array([3, 2**32 + 3]), "int32"))
        with self.assertRaisesRegex(ValueError, "came as float32"):
            helpers.sequential((), DynamicEmbedding(1), dtype="int64")(np.float32([2**30]))

    @parameterized.parameters("float16", "bfloat16")
    def test_half_rows_keep_small_steps_on_average_and_are_saved(self, row_dtype):
        def make():
            layer = DynamicEmbedding(8, initializer="ones", row_dtype=row_dtype)
            return helpers.sequential((), layer, dtype="int64")

        model, keys, folder = make(), np.arange(500), helpers.temp_dir(self)
        layer, optimizer = model.layers[0], DynamicEmbeddingOptimizer(keras.optimizers.Adam(1e-4))
        for _ in range(20):  # Rounding to the nearest would leave each value at 1.
            support.step(layer, optimizer, keys)
        rows = layer.items()[1]
        self.assertAllClose(rows.mean(), 1 - 20e-4, atol=2e-4)
        self.assertAllEqual(rows, tf.cast(tf.cast(rows, row_dtype), "float32"))
        self.assertEqual(table_of(layer).rows.columns["values"].array.dtype.name, row_dtype)

        copies = [make(), make(), make()]
        copies[0].set_weights(model.get_weights())
        tf.train.Checkpoint(copies[1]).read(tf.train.Checkpoint(model).write(str(folder / "ckpt")))
        wb.embeddings.save_delta(model, folder / "delta")
        wb.embeddings.apply_delta(copies[2], folder / "delta")
        model.export(folder / "served", verbose=False)
        loaded = tf.saved_model.load(folder / "served")
        for copy in *copies, self.reloaded(model), loaded.serve:
            self.assertAllEqual(copy(keys), rows)
        self.assertAllClose(wb.embeddings.cluster_table(layer, 8)(keys), rows)

    def test_a_value_that_float16_cannot_hold_is_refused(self):
        half, wide = DynamicEmbedding(1, dtype="float16"), DynamicEmbedding(1)
        wide.assign([1], [[1e5]])
        for fill in lambda: half.assign([1], [[1e5]]), lambda: half.set_weights(wide.get_weights()):
            with self.assertRaisesRegex(ValueError, "too large for the float16"):
                fill()
        self.assertEqual(half.size(), 0)

    def test_a_dropped_table_frees_its_rows(self):
        layer = DynamicEmbedding(2)
        layer.assign([1], [[2, 3]])
        rows = weakref.ref(table_of(layer).rows.columns["values"].array)
        del layer
        gc.collect()
        self.assertIsNone(rows())

    @parameterized.parameters(
        ({"shards": 0}, "shards must be"),
        ({"combiner": "max"}, "combiner must be one of .*sqrtn"),
        ({"eviction": "lru"}, "eviction must be one of .*age"),
        ({"max_size": 2.5}, "max_size must be"),
        ({"key_dtype": "float32"}, "key_dtype must be one of .*string"),
        ({"initializer": "glorot_uniform"}, "Use RandomUniform"),
        ({"row_dtype": "int8"}, "row_dtype must be one of .*bfloat16"),
        ({"max_age": 0}, "max_age must be"),
        ({"padding_id": 0, "key_dtype": "string"}, "like the ids"),
    )
    @helpers.quick
    def test_bad_options(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            DynamicEmbedding(2, **options)

    @helpers.quick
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


if __name__ == "__main__":
    absltest.main()
