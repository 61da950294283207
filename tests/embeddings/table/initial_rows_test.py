"""The hashes of keys, and the rows of keys that a table does not hold."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import (
    DynamicEmbedding,
)
from weightbook.embeddings._layers.dynamic import table_of
from weightbook.embeddings._table import hashing


class InitialRowsTest(support.TestCase):
    @helpers.quick
    def test_an_unseen_key_has_the_same_row_in_any_batch_and_table_of_that_name(self):
        keys = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 1001)
        for initializer in "random_uniform", "random_normal":
            rows = DynamicEmbedding(5, initializer=initializer, name="a")(keys).numpy()
            other = DynamicEmbedding(5, initializer=initializer, shards=7, name="a")
            other.assign(keys[:10], np.ones((10, 5)))
            self.assertAllEqual(tf.function(other)(keys[::-1])[:-10], rows[::-1][:-10])
            self.assertAllEqual(other(keys[500]), rows[500])

    @helpers.quick
    def test_hashes_are_splitmix64(self):
        expected = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]  # Its first outputs for the seed 0.
        keys = tf.constant([0, 0x9E3779B97F4A7C15 - 2**64], tf.int64)
        self.assertEqual(hashing.splitmix64(keys).numpy().tolist(), expected)
        counts = np.bincount(hashing.shard_of(np.arange(8000) * 2**32, 8))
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

    @helpers.quick
    def test_the_basic_ops_give_the_same_hashes(self):
        keys = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 1000)
        keys = tf.constant(np.concatenate([keys, support.EXTREMES]))
        for shift in 1, 27, 30, 31, 32, 40, 52:
            bits = keys.numpy().view("uint64")
            with hashing.basic_ops():
                found = hashing.xor_shift(keys, shift).numpy().view("uint64")
            self.assertAllEqual(found, bits ^ (bits >> np.uint64(shift)))

    @parameterized.parameters(("user", "item"), ("embedding_1", "embedding_2"), (None, None))
    def test_two_tables_start_differently(self, *names):
        first, second = (DynamicEmbedding(4, name=name)([0, 1, 2]) for name in names)
        self.assertEmpty(np.intersect1d(first, second))

    def test_a_table_without_a_name_follows_the_global_seed_and_is_stored_with_its_own(self):
        def make(seed):
            keras.utils.set_random_seed(seed)
            return helpers.sequential((), DynamicEmbedding(4), dtype="int64")

        source, x, folder = make(0), np.arange(3), helpers.temp_dir(self)
        self.assertAllEqual(make(0)(x), source(x))
        source.save_weights(folder / "m.weights.h5")
        tf.train.Checkpoint(source).write(str(folder / "ckpt"))
        for load in (
            lambda model: model.load_weights(folder / "m.weights.h5"),
            lambda model: model.set_weights(source.get_weights()),
            lambda model: tf.train.Checkpoint(model).read(str(folder / "ckpt")),
        ):
            (traced := tf.function(target := make(1)))(x)
            load(target)
            self.assertAllEqual(traced(x), source(x))
        self.assertAllEqual(self.reloaded(source)(x), source(x))

    @parameterized.product(
        initializer=["random_uniform", "random_normal", "truncated_normal", "ones"],
        dtype=["float32", "float64"],
    )
    @helpers.quick
    def test_the_loops_and_the_graphs_give_the_same_bits(self, initializer, dtype):
        keys = np.r_[np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 999), support.EXTREMES]
        table = table_of(DynamicEmbedding(19, initializer=initializer, dtype=dtype, shards=7))
        in_graph = tf.function(lambda x: table.initial.in_graph(x, table.initial.salt))
        self.assertAllEqual(table.initial.rows(keys), in_graph(keys))
        self.assertAllEqual(table.partition.shard_of(keys), hashing.shard_of(keys, 7))

    def test_the_text_in_the_evaluators_stored_checksums_stays_the_same(self):
        table = table_of(DynamicEmbedding(4, initializer=keras.initializers.RandomUniform(1, 3, 7)))
        self.assertEqual(repr(table.initial), "Initial(kind='uniform', offset=1, scale=2, seed=7)")

    def test_the_seed_changes_the_rows(self):
        first, second = (
            DynamicEmbedding(4, initializer=keras.initializers.RandomUniform(seed=seed))([0, 1, 2])
            for seed in (1, 2)
        )
        self.assertEmpty(np.intersect1d(first, second))


if __name__ == "__main__":
    absltest.main()
