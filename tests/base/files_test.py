"""Writing and reading files. tests/export/atomic_test.py interrupts real writes."""

import os
import pathlib
import sys
from unittest import mock

from absl.testing import absltest

from tests import helpers
from weightbook._base import files


@helpers.quick
class FilesTest(absltest.TestCase):
    def test_a_staged_file_can_have_a_suffix_and_is_kept_only_on_success(self):
        path = helpers.temp_dir(self) / "model"
        with files.replacing(str(path), suffix=".keras") as staged:
            self.assertEndsWith(staged, ".keras")
            pathlib.Path(staged).write_text("first")
        with self.assertRaises(KeyError), files.replacing(str(path), suffix=".keras") as staged:
            pathlib.Path(staged).write_text("second")
            raise KeyError
        self.assertEqual((os.listdir(path.parent), path.read_text()), (["model"], "first"))

    def test_a_bad_output_is_found_and_nothing_is_left(self):
        folder = helpers.temp_dir(self)
        (folder / "file").write_text("mine")
        for name, is_folder in ("new/er/a", False), ("file", False), ("", True), ("new/", True):
            files.check_writable(f"{folder}/{name}", is_folder)
        for name, is_folder, message in [
            ("file/sub/a", False, "file is a file"),
            ("file", True, "file is a file. Give the name of a folder"),
            ("", False, "is a folder. Give the name of a file"),
            ("new/", False, "is a folder"),
            (f"new/{'a' * 300}", False, "name too long"),
            (f"{'a' * 300}/a", True, "name too long"),
        ]:
            with self.assertRaisesRegex(OSError, message):
                files.check_writable(f"{folder}/{name}", is_folder)
        self.assertEqual((os.listdir(folder), (folder / "file").read_text()), (["file"], "mine"))

    @absltest.skipUnless(sys.platform == "linux", "Not even root can write to Linux's /proc.")
    def test_a_folder_that_takes_no_files(self):
        with self.assertRaisesRegex(OSError, "Cannot write /proc/new/a: .* Give another path"):
            files.check_writable("/proc/new/a")

    def test_an_address_works_through_tensorflow_and_says_when_that_is_missing(self):
        files.write_bytes("ram://files_test/a", b"data")
        with files.readable("ram://files_test/a") as local:
            self.assertEqual(pathlib.Path(local).read_bytes(), b"data")
        self.enter_context(mock.patch.dict(sys.modules, tensorflow=None))
        with self.assertRaisesRegex(ImportError, "needs TensorFlow"):
            files.exists("ram://files_test/a")


if __name__ == "__main__":
    absltest.main()
