"""The store of a table's rows, in memory and in files."""

import errno
import gc
import os
import shutil
import subprocess
import sys
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import weightbook as wb
from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import DynamicEmbedding, _loops
from weightbook.embeddings._table.columns import Column
from weightbook.embeddings._table.store import Store

_LOOK_UP = """
import sys, weightbook as wb
wb.embeddings.DynamicEmbedding(2, directory=sys.argv[1])
assert "numba" not in sys.modules and wb.__file__.startswith(sys.argv[2]), wb.__file__
table = wb.embeddings.DynamicEmbedding(1, initializer="ones", directory=sys.argv[1])
print(table([3]).numpy().item(), flush=True)
import os; os.kill(os.getpid(), 9)
"""


def contents(store):
    return dict(zip(store["keys"].tolist(), store["values"].tolist(), strict=True))


class StoreTest(support.TestCase):
    @parameterized.parameters(20, 3000)
    @helpers.quick
    def test_it_equals_a_dict(self, count):
        rng, store, expected = np.random.default_rng(0), Store(values=Column("float64")), {}
        pool = np.r_[support.EXTREMES, np.arange(2, count) * 2**32]
        for _ in range(200):
            keys = rng.choice(pool, rng.integers(count // 2), replace=False)
            if rng.random() < 0.5:
                store.put({"keys": keys, "values": (values := rng.random(len(keys)))})
                expected |= zip(keys.tolist(), values.tolist(), strict=True)
            else:
                store.remove(keys)
                expected = {k: expected[k] for k in expected.keys() - set(keys.tolist())}
            self.assertEqual(contents(store), expected)
            found = store.read(pool, ["values"])["values"].tolist()
            self.assertEqual(found, [expected[key] for key in pool.tolist() if key in expected])

    @helpers.quick
    def test_ctrl_c_leaves_no_key_half_added_or_removed(self):
        def interrupted(change, argument):
            def insert(*arguments):
                patch.stop()
                raise KeyboardInterrupt

            (patch := mock.patch.object(_loops.index, "insert", insert)).start()
            self.assertRaises(KeyboardInterrupt, change, argument)

        (store := Store(values=Column("int64"))).clear(capacity=9)
        interrupted(store.put, {"keys": np.arange(4), "values": np.arange(4) * 10})
        interrupted(store.remove, np.array([0, 2]))
        self.assertEqual(contents(store), {1: 10, 3: 30})
        self.assertAllEqual(store.read(np.arange(4), ["values"])["values"], [10, 30])


class DirectoryTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = helpers.temp_dir(self)

    @parameterized.parameters({"shards": 1}, {"shards": 3, "row_dtype": "bfloat16", "max_age": 2})
    @helpers.quick
    def test_a_table_in_files_equals_one_in_memory(self, **options):
        options["directory"], models = str(self.folder / "new" / "rows"), []
        for own in options, options | {"directory": None}:
            keras.utils.set_random_seed(0)
            models.append(support.trained(**own))
        self.assertSameModel(*models)
        self.assertLen(os.listdir(options["directory"]), 2 * 3)
        prefix = tf.train.Checkpoint(models[0]).write(str(self.folder / "ckpt"))
        support.train(models[0], [7])
        tf.train.Checkpoint(models[0]).read(prefix)
        self.assertSameModel(*models)
        models.clear()
        gc.collect()
        self.assertEmpty(os.listdir(options["directory"]))

    def test_a_full_disk_changes_no_table(self):
        model, x = support.ranker("ab", directory=self.folder), support.ids_for("ab")
        model.train_on_batch(x, np.ones(16))
        (large := support.ranker("ab")).get_layer("b").assign(np.arange(999), np.ones((999, 4)))
        prefix = tf.train.Checkpoint(large).write(str(self.folder / "ckpt"))
        wb.embeddings.save_delta(large, self.folder / "delta")
        before, full = model.get_weights(), OSError(errno.ENOSPC, "No space left on device")
        for change in (
            lambda: model.train_on_batch([x[0], x[1] + 100], np.ones(16)),
            lambda: model.get_layer("a").assign(np.arange(999), np.ones((999, 4))),
            lambda: tf.train.Checkpoint(model).read(prefix),
            lambda: wb.embeddings.apply_delta(model, self.folder / "delta"),
        ):
            with mock.patch.object(os, "posix_fallocate", side_effect=full):
                self.assertRaisesRegex(OSError, "cannot grow in .*No space left", change)
            for old, new in zip(before, model.get_weights(), strict=True):
                self.assertAllEqual(old, new)
        model.train_on_batch([x[0], x[1] + 100], np.ones(16))

    def test_it_runs_with_no_cache_and_the_files_of_a_killed_process_are_deleted(self):
        rows, package = self.folder / "rows", self.folder / "weightbook"
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(os.path.dirname(wb.__file__), package, ignore=skipped)
        (blocked := package / "embeddings/_loops/__pycache__").touch()  # Even root cannot write.
        living = DynamicEmbedding(2, directory=rows)
        own, names = set(os.listdir(rows)), ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR")
        environment = os.environ | dict.fromkeys(names, str(blocked))
        command = [sys.executable, "-c", _LOOK_UP, rows, self.folder]
        result = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True)
        self.assertEqual(result.stdout, b"1.0\n", result.stderr)
        self.assertLess(own, set(os.listdir(rows)))
        DynamicEmbedding(2, directory=rows)
        gc.collect()
        self.assertEqual(set(os.listdir(rows)), own)
        self.assertEqual(living.size(), 0)


if __name__ == "__main__":
    absltest.main()
