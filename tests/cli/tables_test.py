"""`weightbook reshard`, and `inspect` on tables."""

import contextlib
import io
import json
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest

import _weightbook_main
from tests import helpers
from tests.embeddings import support
from tests.formats import tables_test
from weightbook.embeddings import DynamicEmbedding
from weightbook.embeddings._storage import schema
from weightbook.embeddings._storage.checkpoints import shard_files
from weightbook.embeddings._table import hashing

STORED = tables_test.FOLDER / "ckpt"


def run(*arguments):
    """The status, and what was printed."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        return _weightbook_main.main(list(map(str, arguments))), out.getvalue()


class TablesTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = helpers.temp_dir(self)

    def test_reshard_moves_every_key_to_its_shard_and_keeps_the_rest(self):
        layer, position = DynamicEmbedding(2, shards=3), iter(tf.data.Dataset.range(9))
        layer.assign(np.arange(500), helpers.normal(500, 2))
        next(position)
        checkpoint = tf.train.Checkpoint(table=layer, position=position)
        with mock.patch.object(schema.Header, "chunk_size", 64):
            tf.train.CheckpointManager(checkpoint, self.folder / "old", 1).save()
        status, _ = run("reshard", self.folder / "old", "-n", 5, "-o", self.folder / "new")
        self.assertEqual(status, 0)

        prefix = tf.train.latest_checkpoint(self.folder / "new")
        reader = shard_files.Reader(prefix)
        for shard in range(5):
            chunks = reader.contents(*reader.tables, into=5, wanted=[shard]).chunks()
            keys = np.concatenate([columns["keys"] for _, columns in chunks])
            self.assertCountEqual(
                keys, np.flatnonzero(hashing.shard_of(np.arange(500), 5) == shard)
            )
        other, position = DynamicEmbedding(2), iter(tf.data.Dataset.range(9))
        tf.train.Checkpoint(table=other, position=position).restore(prefix).assert_consumed()
        self.assertSameTable(layer, other)
        self.assertEqual(next(position), 1)

    def test_reshard_keeps_slots_counters_and_the_other_tables(self):
        run("reshard", f"{STORED}.index", "-n7", "--table=by_word", "-o", self.folder)
        tables = json.loads(run("inspect", self.folder, "--json")[1])["tables"]
        self.assertEqual({t["name"]: t["shards"] for t in tables}, {"by_id": 2, "by_word": 7})
        model = tables_test.model(1)
        tf.train.Checkpoint(model=model).read(str(self.folder / "ckpt"))
        expected = np.load(tables_test.FOLDER / "expected.npz")["after_a_step"]
        self.assertAllClose(tables_test.train(model, 6)(tables_test.X), expected)

    def test_inspect(self):
        for path in STORED, tables_test.FOLDER / "model.keras":
            status, text = run("inspect", path)
            self.assertEqual(status, 0)
            self.assertIn(
                "by_word: 4 string keys of 2 float32 values, 192 bytes, after 3 steps", text
            )
            self.assertIn(
                "slots of Adam: momentum, velocity\n  waiting for admission: 1 keys", text
            )
        self.assertRegex(run("inspect", STORED)[1], r"shard 1: \d keys in .*data-00003-of-00005")

    def test_errors_write_nothing(self):
        plain = tf.train.Checkpoint(v=tf.Variable(1)).write(str(self.folder / "plain"))
        cut = tf.train.Checkpoint(t=DynamicEmbedding(1)).write(str(self.folder / "cut"))
        (self.folder / "cut.data-00000-of-00002").write_bytes(b"")
        before, new = set(self.folder.iterdir()), self.folder / "new"
        for arguments, message in (
            (["reshard", new, "-n2", "-o", new], "is no checkpoint"),
            (["reshard", plain, "-n2", "-o", new], "no dynamic table"),
            (["reshard", cut, "-n2", "-o", new], "cut.data-00000-of-00002 is cut short"),
            (["reshard", STORED, "-n2", "-o", self.folder], "is in use"),
            (["reshard", STORED, "-n2", "-o", new, "--table=x"], "['by_id', 'by_word']"),
            (["inspect", plain], "only lists the dynamic tables"),
        ):
            status, text = run(*arguments)
            self.assertEqual(status, 1)
            self.assertIn(message, text)
        self.assertEqual(set(self.folder.iterdir()), before)


if __name__ == "__main__":
    absltest.main()
