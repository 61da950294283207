"""Tables in TensorFlow's checkpoints."""

import os
import shutil
import signal
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import weightbook as wb
from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import DynamicEmbedding
from weightbook.embeddings._storage import schema

_KILLED = """
import os, sys, numpy as np, tensorflow as tf
from weightbook.embeddings import DynamicEmbedding
from weightbook.embeddings._storage.checkpoints import shard_files
layer = DynamicEmbedding(2, shards=3)
manager = tf.train.CheckpointManager(tf.train.Checkpoint(table=layer), sys.argv[1], 1)
layer.assign(np.arange(50), np.ones((50, 2)))
manager.save()
layer.assign(np.arange(90), np.zeros((90, 2)))
write = shard_files.write
shard_files.write = lambda p, t: os.kill(os.getpid(), 9) if p.endswith("2") else write(p, t)
manager.save()
"""

_ENDED_WITH_A_SCRATCH_FOLDER = """
import os, signal
from weightbook.embeddings._storage.checkpoints import saver
open(os.path.join(saver._scratch_folder(), "unused"), "w").close()
print(saver._scratch_folder(), flush=True)
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
os.kill(os.getpid(), signal.SIGTERM)
"""


# Each kind runs in a process that has never had a table, and is forked before TensorFlow starts.
_RESTORED_BEFORE_ANY_TABLE = """
import os, sys, keras, numpy as np, tensorflow as tf, weightbook as wb

class Model(keras.Model):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.first = kind, keras.layers.Embedding(4, 2)

    def build(self, shape):
        tables = {name: wb.embeddings.DynamicEmbedding(2, name=name) for name in ORDER}
        if self.kind == "attributes":
            self.one, self.other = tables.values()
        else:
            self.tables = list(tables.values())
        self.last, self.gain = keras.layers.Dense(2), self.add_weight(shape=(2,))

    def call(self, x):
        a, b = map(self.get_layer, "ab")
        return self.last(self.first(x) + a(x) - b(x)) * self.gain

def save(kind):
    (model := Model(kind))(x)
    for i, name in enumerate("ab"):
        model.get_layer(name).assign(x, np.eye(4, 2, -i))
    tf.train.Checkpoint(model=model).write(kind)
    np.save(kind, model(x))

def restore(kind):
    root = tf.train.Checkpoint() if kind == "attached" else tf.train.Checkpoint(model=Model(kind))
    root.read(kind).expect_partial()
    if kind == "attached":
        root.model = Model(kind)
    outputs = root.model.predict(x, verbose=0) if kind == "predicted" else root.model(x)
    np.testing.assert_allclose(outputs, np.load(kind + ".npy"), atol=1e-6)

x, kinds = np.arange(4), ("attributes", "list", "attached", "predicted")
for ORDER, job, chosen in [("ab", save, kinds), *(("ba", restore, [kind]) for kind in kinds)]:
    if not os.fork():
        list(map(job, chosen))
        os._exit(0)
    print(os.wait()[1], flush=True)
"""


def filled(count, shards=None, width=2, seed=0):
    layer = DynamicEmbedding(width, shards=shards)
    layer.assign(np.arange(count) * 2**32, helpers.normal(count, width, seed=seed))
    return layer


class CheckpointTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = helpers.temp_dir(self)

    def save(self, name="ckpt", **objects):
        return tf.train.Checkpoint(**objects).write(str(self.folder / name))

    @helpers.quick
    def test_any_number_of_shards_restores_into_any_other(self):
        for before, after in (1, 1), (1, 4), (3, 2), (4, 6), (6, 1):
            source, target = filled(700, before), filled(900, after, seed=1)
            with support.small_chunks():
                prefix = self.save(f"{before}-{after}", table=source)
            self.assertLen(list(self.folder.glob(f"{before}-{after}.data-*")), before + 1)
            tf.train.Checkpoint(table=target).read(prefix).assert_consumed()
            self.assertSameTable(source, target)

    @parameterized.parameters("unbuilt", "built", "in_use", "uncompiled")
    def test_training_resumes_as_if_it_had_never_stopped(self, state):
        source = support.trained(shards=3, **support.LIMITS)
        prefix = self.save(model=source)
        target = support.recommender(shards=2, eager=state != "in_use", **support.LIMITS)
        if state == "built":
            target(support.batch()[0])
        elif state == "in_use":
            support.train(target, [7, 8])
        elif state == "uncompiled":
            target = support.Recommender(support.LIMITS)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            status = tf.train.Checkpoint(model=target).read(prefix)
            if state == "uncompiled":
                self.assertSameModel(source, target)
                target.compile(
                    wb.embeddings.DynamicEmbeddingOptimizer("adam"), "mse", run_eagerly=True
                )
            for model in source, target:
                support.train(model, [3, 4, 5])
        self.assertSameModel(source, target, tolerance=1e-5)
        self.assertLen(target.weights, len(source.weights))
        status.assert_consumed()

    @parameterized.parameters("made_in_build", "given", "sequential")
    @helpers.quick
    def test_restore_may_come_before_the_model_is_built(self, kind):
        class Model(keras.Model):
            def __init__(self, tables=None):
                super().__init__()
                self.dense, self.tables = keras.layers.Dense(2), tables

            def build(self, shape):
                self.tables = self.tables or [DynamicEmbedding(2)]
                self.last = keras.layers.Dense(2)

            def call(self, x):
                return self.last(self.dense(self.tables[0](x)))

        def make():
            if kind == "sequential":
                return keras.Sequential([DynamicEmbedding(2), keras.layers.Dense(2)])
            return Model([DynamicEmbedding(2)] if kind == "given" else None)

        source, target, x = make(), make(), np.arange(4)
        source(x)
        next(t for t in source.layers if isinstance(t, DynamicEmbedding)).assign(x, np.eye(4, 2))
        tf.train.Checkpoint(model=target).read(self.save(model=source))
        self.assertAllEqual(target(x), source(x))

    def test_a_model_that_was_never_called_saves_the_tables_in_its_dict(self):
        source, target = support.Recommender(), support.Recommender()
        source.tables["user"].assign([1], np.ones((1, 4)))
        tf.train.Checkpoint(model=target).read(self.save(model=source))
        self.assertSameTable(source.tables["user"], target.tables["user"])

    def test_a_model_may_be_attached_after_the_restore(self):
        source, root = support.trained(1), tf.train.Checkpoint()
        root.read(self.save(model=source)).expect_partial()
        root.model = support.Recommender()
        self.assertSameModel(source, root.model)

    def test_restore_may_come_before_the_first_table_of_a_process(self):
        result = helpers.python("-c", _RESTORED_BEFORE_ANY_TABLE, cwd=self.folder)
        self.assertEqual(result.stdout.split(), ["0"] * 5, result.stderr[-3000:])

    def test_a_checkpoint_can_be_written_in_a_function(self):
        source, target = filled(9, 2), filled(1)
        checkpoint, prefix = tf.train.Checkpoint(table=source), str(self.folder / "ckpt")
        tf.function(lambda: checkpoint.write(prefix))()
        tf.train.Checkpoint(table=target).read(prefix)
        self.assertSameTable(source, target)

    def test_saving_in_the_background_is_refused(self):
        checkpoint = tf.train.Checkpoint(table=filled(2))
        with self.assertRaisesRegex(ValueError, "enable_async"):
            options = tf.train.CheckpointOptions(enable_async=True)
            checkpoint.write(str(self.folder / "ckpt"), options)

    def test_a_manager_keeps_whole_checkpoints_and_no_more(self):
        layer = DynamicEmbedding(1, shards=3)
        checkpoint = tf.train.Checkpoint(table=layer)
        manager = tf.train.CheckpointManager(checkpoint, self.folder, max_to_keep=2)
        for count in range(1, 5):
            layer.assign(np.arange(count), np.full((count, 1), count))
            manager.save()
        names = [path.name.partition(".")[0] for path in self.folder.iterdir()]
        self.assertCountEqual(names, ["checkpoint", *["ckpt-3", "ckpt-4"] * 5])
        for count, prefix in enumerate(manager.checkpoints, 3):
            checkpoint.restore(prefix)
            self.assertAllEqual(layer.items()[1], np.full((count, 1), count))

    @parameterized.product(fault=["missing", "cut", "flipped", "swapped"], number=[0, 4])
    @helpers.quick
    def test_a_bad_shard_is_named_and_changes_no_table(self, fault, number):
        prefix = self.save(a=filled(300, 2), b=filled(300, 3))
        self.save("other", a=filled(300, 2, seed=1), b=filled(300, 3, seed=1))
        file = self.folder / f"ckpt.data-{number:05}-of-00006"
        data = bytearray(file.read_bytes())
        data[-100] ^= 1
        {
            "missing": file.unlink,
            "cut": lambda: file.write_bytes(data[: len(data) // 2]),
            "flipped": lambda: file.write_bytes(data),
            "swapped": lambda: shutil.copy(self.folder / f"other{file.suffix}", file),
        }[fault]()
        tables = {"a": filled(5), "b": filled(5)}
        with self.assertRaisesRegex((ValueError, OSError), f"^{file}"):
            tf.train.Checkpoint(**tables).read(prefix).expect_partial()
        for table in tables.values():
            self.assertSameTable(table, filled(5))

    def test_another_kind_of_table_is_refused(self):
        prefix = self.save(table=filled(5))
        for layer, message in (
            (filled(2, width=3), "data-00000-of-00002 has rows of width 2"),
            (DynamicEmbedding(2, key_dtype="string"), "keys of type int64"),
        ):
            before = layer.size()
            with self.assertRaisesRegex(ValueError, message):
                tf.train.Checkpoint(table=layer).read(prefix).expect_partial()
            self.assertEqual(layer.size(), before)
        with mock.patch.object(schema, "FORMAT_VERSION", 4):
            prefix = self.save("newer", table=DynamicEmbedding(2, row_dtype="float16"))
        with self.assertRaisesRegex(ValueError, "Upgrade weightbook"):
            tf.train.Checkpoint(table=filled(1)).read(prefix).expect_partial()

    def test_the_slots_of_another_optimizer_are_not_taken(self):
        source, target = filled(3), filled(1)
        for layer, inner in (source, "adam"), (target, keras.optimizers.SGD(momentum=0.9)):
            support.step(layer, wb.embeddings.DynamicEmbeddingOptimizer(inner), [0])
        with self.assertWarnsRegex(UserWarning, "slots of Adam"):
            tf.train.Checkpoint(table=target).read(self.save(table=source))
        self.assertSameTable(source, target)
        self.assertAllEqual(target.items("momentum")[1], np.zeros((3, 2)))

    def test_a_kill_during_a_save_leaves_the_last_checkpoint(self):
        self.assertEqual(helpers.python("-c", _KILLED, self.folder, check=False).returncode, -9)
        self.assertNotEmpty(list(self.folder.glob("ckpt-2_temp/shard-*")))
        layer = DynamicEmbedding(2, shards=2)
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(table=layer), self.folder, 1)
        manager.restore_or_initialize()
        self.assertAllEqual(layer.items()[1], np.ones((50, 2)))
        other = DynamicEmbedding(2)
        tf.train.Checkpoint(table=other).restore(manager.save())
        self.assertSameTable(layer, other)

    def test_sigterm_leaves_no_scratch_folder(self):
        result = helpers.python("-c", _ENDED_WITH_A_SCRATCH_FOLDER, check=False)
        self.assertEqual(result.returncode, -signal.SIGTERM, result.stderr)
        self.assertFalse(os.path.exists(result.stdout.strip()))


if __name__ == "__main__":
    absltest.main()
