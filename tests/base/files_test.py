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

    def test_an_address_works_through_tensorflow_and_says_when_that_is_missing(self):
        files.write_bytes("ram://files_test/a", b"data")
        with files.readable("ram://files_test/a") as local:
            self.assertEqual(pathlib.Path(local).read_bytes(), b"data")
        self.enter_context(mock.patch.dict(sys.modules, tensorflow=None))
        with self.assertRaisesRegex(ImportError, "needs TensorFlow"):
            files.exists("ram://files_test/a")


if __name__ == "__main__":
    absltest.main()
