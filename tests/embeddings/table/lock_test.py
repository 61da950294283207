"""Lookups in one thread, while another changes the table in each way that it can."""

from concurrent import futures

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import DynamicEmbedding, apply_delta, cluster_table, save_delta
from weightbook.embeddings._layers.dynamic import table_of

KEYS = np.arange(1, 20_001)


def rows_of(keys):
    """A row spells its key, with few enough values that clustering keeps them."""
    return np.stack([keys // 10**i % 10 + 1 for i in range(5)], 1).astype("float32")


def filled(**options):
    layer = DynamicEmbedding(5, initializer="zeros", **options)
    layer.assign(KEYS, rows_of(KEYS))
    return layer


class LockTest(support.TestCase):
    def assertOwnOrInitialRows(self, layer, change, may_be_absent=True):
        lookup, expected, lookups = tf.function(layer), rows_of(KEYS), 0
        lookup(KEYS)
        with futures.ThreadPoolExecutor(1) as pool:
            writer = pool.submit(lambda: [change(np.random.default_rng(i)) for i in range(25)])
            while not (lookups and writer.done()):
                rows, lookups = (lookup if lookups % 2 else layer)(KEYS).numpy(), lookups + 1
                is_absent = (rows == 0).all(1) & may_be_absent
                self.assertTrue(((rows == expected).all(1) | is_absent).all())
            writer.result()

    @helpers.quick
    def test_remove_and_assign(self):
        def change(rng):
            layer.remove(keys := rng.choice(KEYS, 5000, replace=False))
            layer.assign(keys, rows_of(keys))

        self.assertOwnOrInitialRows(layer := filled(), change)

    def test_steps_that_grow_and_evict(self):
        def change(rng):
            support.step(layer, optimizer, -rng.integers(2**40, size=4000), 0.0)

        optimizer = support.sgd()
        self.assertOwnOrInitialRows(layer := filled(max_size=50_000), change)

    def test_a_restore_is_seen_whole(self):
        checkpoint = tf.train.Checkpoint(table=(layer := filled()))
        prefix = checkpoint.write(str(helpers.temp_dir(self) / "ckpt"))
        self.assertOwnOrInitialRows(layer, lambda _: checkpoint.read(prefix), may_be_absent=False)

    @parameterized.parameters(False, True)
    def test_deltas(self, clustered):
        source, target, path = filled(), filled(), helpers.temp_dir(self) / "delta"
        target = cluster_table(target) if clustered else target

        def change(rng):
            source.remove(-KEYS)
            keys = rng.choice(KEYS, 200, replace=False)
            source.assign([*keys, *-keys], np.tile(rows_of(keys), (2, 1)))
            save_delta(source, path, full=bool(rng.random() < 0.2))
            apply_delta(target, path)

        self.assertOwnOrInitialRows(target, change, may_be_absent=False)

    def test_a_failed_write_releases_the_table(self):
        lock = table_of(layer := filled()).lock

        with self.assertRaises(ZeroDivisionError), lock:
            raise ZeroDivisionError
        with futures.ThreadPoolExecutor(1) as pool:
            self.assertAllEqual(pool.submit(layer, [7]).result(60), rows_of(np.array([7])))
            pool.submit(layer.remove, [7]).result(60)

    def test_a_checkpoint_is_of_one_moment_while_another_thread_trains(self):
        layer, optimizer = DynamicEmbedding(1, initializer="zeros", shards=3), support.sgd()
        support.step(layer, optimizer, KEYS)
        prefix, copy = str(helpers.temp_dir(self) / "ckpt"), DynamicEmbedding(1)
        with futures.ThreadPoolExecutor(1) as pool:
            trainer = pool.submit(lambda: [support.step(layer, optimizer, KEYS) for _ in range(99)])
            while not (copy.size() and trainer.done()):
                tf.train.Checkpoint(table=layer).write(prefix)
                tf.train.Checkpoint(table=copy).read(prefix)
                self.assertLen(np.unique(copy.items()[1]), 1)


if __name__ == "__main__":
    absltest.main()
