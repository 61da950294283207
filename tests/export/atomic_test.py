"""A save that is killed, or runs out of disk, leaves the previous file whole."""

import itertools
import os
import signal
from unittest import mock

import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.export import interrupted
from weightbook._base import files


def contents(directory):
    paths = (p for p in directory.rglob("*") if p.is_file() and ".weightbook-" not in str(p))
    return {path: path.read_bytes() for path in paths}


class AtomicTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = helpers.temp_dir(self)

    def interrupt(self, mode, *names):
        for name in names:
            interrupted.EXPORTERS[name](interrupted.model(4), self.directory / name)
        before = contents(self.directory)
        arguments = "-B", "-m", "tests.export.interrupted", self.directory, mode, *names
        result = helpers.python(*arguments, check=False)
        self.assertEqual(contents(self.directory), before)
        return result

    def test_a_full_disk(self):
        result = self.interrupt("full", *interrupted.EXPORTERS)
        self.assertEqual(result.returncode, 0, result.stderr)
        for name in interrupted.EXPORTERS:
            self.assertIn(f"{name} Could not write {self.directory / name}", result.stdout)
        self.assertEmpty(list(self.directory.glob(".*")))

    @parameterized.parameters("packed", "checkpoint", "saved")
    def test_a_kill_in_the_middle_of_a_write(self, name):
        self.assertEqual(self.interrupt("kill", name).returncode, -signal.SIGXFSZ)

    def test_a_checkpoint_is_whole_between_any_two_renames(self):
        prefix, target = self.directory / "model", interrupted.model(4)
        models = [wb.strip_clustering(interrupted.model(4)) for _ in range(4)]
        wb.export.save_checkpoint(models[0], prefix)
        move, moves = files.move_file, []
        for old, new in itertools.pairwise(models):

            def check_and_move(staged, path, old=old):
                wb.export.restore_checkpoint(target, prefix)
                self.assertSameBits(wb.strip_clustering(target), old)
                moves.append(move(staged, path))

            with mock.patch.object(files, "move_file", check_and_move):
                wb.export.save_checkpoint(new, prefix)
        self.assertLen(moves, 3 + 2 + 3)
        self.assertLen(os.listdir(self.directory), 3)

    @parameterized.parameters(True, False)
    def test_a_saved_model_is_replaced_whole(self, can_exchange):
        path, x = self.directory / "saved", helpers.normal(2, 400)
        wb.export.save_saved_model(interrupted.model(4), path)
        new, exchange = interrupted.model(5), files._exchange if can_exchange else lambda *_: False
        with mock.patch.object(files, "_exchange", exchange):
            wb.export.save_saved_model(new, path)
        loaded = tf.saved_model.load(str(path))
        self.assertAllClose(loaded.serve(x), new(x), atol=1e-5)
        self.assertEqual(os.listdir(self.directory), ["saved"])

    def test_a_folder_of_other_files_is_not_replaced(self):
        (self.directory / "notes.txt").write_text("mine")
        for path in self.directory, self.directory / "notes.txt":
            with self.assertRaisesRegex(FileExistsError, "would lose .*notes.txt"):
                wb.export.save_saved_model(interrupted.model(4), path)
        self.assertEqual((self.directory / "notes.txt").read_text(), "mine")


if __name__ == "__main__":
    tf.test.main()
