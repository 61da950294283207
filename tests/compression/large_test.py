"""`compress` on a model that counts as large: in groups of layers, and again after a kill."""

import contextlib
import io
import os
import signal
import sys
import weakref
from unittest import mock

from absl.testing import absltest, parameterized

import weightbook as wb
from tests import helpers
from tests.compression import subjects
from weightbook._base import presets
from weightbook.compression import _compress, _work_folder
from weightbook.compression._measure import calibration, curvatures
from weightbook.compression._solve import grid_fitting

X = subjects.correlated(256)
OPTIONS = {"bits": 4, "runtime": "onnx", "calibration_data": X, "tuning_steps": 12}
# It dies just before it would keep something of this kind for the second time.
_KILLED = """
import os, signal, sys
from tests.compression.large_test import OPTIONS, _work_folder, as_large, subjects, wb
keep, seen = _work_folder.WorkFolder.__setitem__, []
def keep_or_die(self, key, arrays):
    seen.append(sys.argv[1] in repr(key)[:12] or sys.argv[1] in arrays)
    if sum(seen) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    keep(self, key, arrays)
_work_folder.WorkFolder.__setitem__ = keep_or_die
with as_large():
    wb.compress(subjects.mlp(), **OPTIONS | {"tuning_steps": 20})
"""


@contextlib.contextmanager
def as_large():
    with (
        mock.patch.object(_compress, "_LARGE_SIZE", 0),
        mock.patch.object(curvatures, "_GROUP_BYTES", 50_000),
    ):
        yield


class LargeTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.cache = helpers.temp_dir(self)
        self.enter_context(mock.patch.dict(os.environ, XDG_CACHE_HOME=str(self.cache)))

    def counting(self, owner, name):
        function = getattr(owner, name)
        return self.enter_context(
            mock.patch.object(owner, name, autospec=True, side_effect=function)
        )

    @parameterized.parameters({}, {"runtime": None, "sparsity": 0.5})
    def test_groups_give_the_same_model_and_are_freed_in_turn(self, **options):
        expected, calibrate, made = (
            wb.compress(subjects.mlp(), **OPTIONS | options),
            calibration.calibrate,
            [],
        )

        def watching(*arguments):
            self.assertEmpty([each for each in made if each()])
            found = calibrate(*arguments)
            made.extend(map(weakref.ref, found[0].values()))
            return found

        with as_large(), mock.patch.object(calibration, "calibrate", side_effect=watching) as calls:
            actual = wb.compress(subjects.mlp(), **OPTIONS | options)
        self.assertEqual(calls.call_count, 2)
        self.assertSameBits(wb.strip_clustering(actual), wb.strip_clustering(expected))
        self.assertEmpty(list((self.cache / "weightbook").iterdir()))

    @parameterized.parameters(("curvature", 1, 2), ("indices", 0, 1), ("tuning", 0, 0))
    def test_it_goes_on_after_a_kill(self, kind, groups_left, weights_left):
        killed = helpers.run(sys.executable, "-c", _KILLED, kind, check=False)
        self.assertEqual(killed.returncode, -signal.SIGKILL, killed.stderr)
        options = OPTIONS | {"tuning_steps": 20}
        expected = wb.compress(subjects.mlp(), **options)
        groups = self.counting(calibration, "calibrate")
        weights = self.counting(grid_fitting.GridFitter, "fit")
        with as_large(), contextlib.redirect_stdout(io.StringIO()) as output:
            actual = wb.compress(subjects.mlp(), **options, verbose=True)
        self.assertEqual((groups.call_count, weights.call_count), (groups_left, weights_left))
        self.assertIn("Going on from", output.getvalue())
        self.assertIn(f"Tuning, step 1/{12 if kind == 'tuning' else 20}", output.getvalue())
        self.assertSameBits(wb.strip_clustering(actual), wb.strip_clustering(expected))

    def test_a_folder_is_only_for_its_own_job(self):
        with contextlib.suppress(KeyboardInterrupt), _work_folder.opened([X]) as folder:
            folder["a"] = {"x": X}
            with _work_folder.opened([X]) as twin:
                self.assertNotIn("a", twin)
            raise KeyboardInterrupt
        with _work_folder.opened([X + 1]) as other:
            self.assertNotIn("a", other)
        with contextlib.suppress(KeyboardInterrupt), _work_folder.opened([X]) as again:
            self.assertAllEqual(again["a"]["x"], X)
            raise KeyboardInterrupt
        os.utime(folder.path, (0, 0))
        with _work_folder.opened([X + 1]):
            self.assertFalse(folder.path.exists())

    @helpers.quick
    def test_a_model_past_the_limit_is_refused(self):
        too_large = self.assertRaisesRegex(ValueError, "compress takes up to")
        with mock.patch.object(presets, "MAX_WEIGHTS", 100), too_large:
            wb.compress(subjects.mlp(), bits=4)


if __name__ == "__main__":
    absltest.main()
