"""The cache of compiled loops, which all of a job's workers share."""

import pathlib
import runpy
import tempfile

import numpy as np
from absl.testing import absltest

from tests import helpers
from weightbook.embeddings._loops import compiling


class CacheTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        (self.folder / "loops.py").write_text("def twice(x):\n    return 2 * x[0]\n")

    def worker(self):
        """The loop as a new process has it."""
        functions = runpy.run_path(self.folder / "loops.py", run_name=__name__)
        return compiling.loop(functions["twice"])

    @helpers.quick
    def test_workers_that_compile_at_once_keep_their_types_apart(self):
        self.worker()(np.array([3]))
        indexes = {path: path.read_bytes() for path in self.folder.rglob("*.nbi")}
        for path in indexes:  # The second worker looks before the first has written its index.
            path.unlink()
        self.worker()(np.array([1.5]))
        for path, content in indexes.items():
            path.write_bytes(content)

        later = self.worker()
        self.assertEqual([later(np.array([x])) for x in (3, 1.5)], [6, 3.0])
        self.assertLen(later.stats.cache_hits, 2)

    @helpers.quick
    def test_a_change_in_another_file_compiles_again(self):
        self.worker()(np.array([3]))
        (self.folder / "parts.py").write_text("AHEAD = 16\n")
        (later := self.worker())(np.array([3]))
        self.assertEmpty(later.stats.cache_hits)


if __name__ == "__main__":
    absltest.main()
