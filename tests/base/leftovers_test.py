"""Real signals to real processes leave no folder and no child, and the old file as it was."""

import os
import pathlib
import signal
import subprocess
import sys
import time

import keras
from absl.testing import absltest, parameterized

import weightbook as wb
from tests import helpers
from weightbook._base import leftovers

_START = """
import os, signal, sys, _weightbook_main
_weightbook_main.DEFER_IMPORTS = True
from weightbook._base import files, leftovers
"""
_BETWEEN_TWO_RENAMES = """
rename, files._exchange = os.rename, lambda *_: False
os.rename = lambda *paths: (rename(*paths), signal.raise_signal(signal.SIGTERM))
with files.staging(sys.argv[1]) as staged:
    os.makedirs(f"{staged}/new")
    files.move_folder(staged, sys.argv[1])
"""
_FORK = """
with leftovers.temporary_folder() as folder:
    if not (fork := os.fork()):
        signal.raise_signal(signal.SIGTERM)
    print(os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]), os.path.exists(folder))
"""


def is_running(process_id):
    try:
        return ") Z " not in pathlib.Path(f"/proc/{process_id}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


@absltest.skipUnless(sys.platform == "linux", "It finds processes in /proc.")
class LeftoversTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder, self.temporary = helpers.temp_dir(self), helpers.temp_dir(self)
        self.file = self.folder / "model.tflite"
        self.file.write_text("old")

    def start(self, *arguments):
        environment = os.environ | {"PYTHONPATH": helpers.python_path(), "TMPDIR": self.temporary}
        process = subprocess.Popen([sys.executable, *arguments], env=environment)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        return process

    def wait_for(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.02)
        return result

    def start_writing(self, mode):
        """The process, and the id of its busy child."""
        process = self.start("-m", "tests.base.signalled", self.file, mode)
        text = self.wait_for(lambda: "".join(p.read_text() for p in self.folder.glob(".*/*.pid")))
        return process, int(text)

    def left(self):
        return [*self.folder.glob(".*"), *self.temporary.glob(".weightbook-*")]

    @helpers.quick
    @parameterized.parameters(signal.SIGTERM, signal.SIGHUP)
    def test_all_is_gone_when_the_process_has_ended(self, number):
        process, child = self.start_writing("main")
        self.assertLen(self.left(), 2)
        process.send_signal(number)
        self.assertEqual(process.wait(), -number)
        self.assertEqual(
            (self.left(), is_running(child), self.file.read_text()), ([], False, "old")
        )

    @parameterized.parameters(("thread", -signal.SIGTERM), ("own_handler", 7))
    def test_all_goes_soon_after_where_the_handler_cannot_be_ours(self, mode, status):
        process, child = self.start_writing(mode)
        process.terminate()
        self.assertEqual(process.wait(), status)
        self.wait_for(lambda: not self.left() and not is_running(child), 20)
        self.assertEqual(self.file.read_text(), "old")

    @parameterized.parameters(("nohup", signal.SIGHUP), ("native_handler", signal.SIGTERM))
    def test_a_signal_that_the_user_lives_through_and_then_sigkill(self, mode, number):
        process, child = self.start_writing(mode)
        process.send_signal(number)
        with self.assertRaises(subprocess.TimeoutExpired):
            process.wait(0.5)
        self.assertEqual((len(self.left()), is_running(child)), (2, True))
        process.kill()
        self.wait_for(lambda: not is_running(child), 20)

    def test_a_command_in_the_middle_of_a_conversion(self):
        source = helpers.temp_dir(self) / "model.safetensors"
        model = helpers.sequential((64,), keras.layers.Dense(64))
        wb.export.save_packed(wb.cluster_weights(model, 4), source)
        process = self.start("-m", "_weightbook_main", "export", source, "-o", self.file, "--force")
        listing = pathlib.Path(f"/proc/{process.pid}/task/{process.pid}/children")
        children = self.wait_for(
            lambda: any(self.folder.glob(".*/*/*")) and listing.read_text().split()
        )
        process.terminate()
        self.assertEqual(process.wait(), -signal.SIGTERM)
        self.assertEqual((self.left(), self.file.read_text()), ([], "old"))
        self.assertEmpty(list(filter(is_running, children)))

    def test_a_folder_that_takes_two_renames_is_not_lost_between_them(self):
        (self.folder / "saved/old").mkdir(parents=True)
        process = self.start("-c", _START + _BETWEEN_TWO_RENAMES, self.folder / "saved")
        self.assertEqual(process.wait(), -signal.SIGTERM)
        self.assertCountEqual(os.listdir(self.folder), ["model.tflite", "saved"])
        self.assertEqual(os.listdir(self.folder / "saved"), ["new"])

    def test_the_end_of_a_fork_leaves_its_parents_folder(self):
        self.assertEqual(helpers.python("-c", _START + _FORK).stdout, "-15 True\n")

    @helpers.quick
    def test_no_handler_stays_but_one_that_the_user_set_meanwhile(self):
        for number in signal.SIGTERM, signal.SIGHUP:
            self.addCleanup(signal.signal, number, signal.signal(number, signal.SIG_DFL))
        with leftovers.temporary_folder():
            with leftovers.temporary_folder():
                pass
            self.assertNotEqual(signal.getsignal(signal.SIGTERM), signal.SIG_DFL)
            signal.signal(signal.SIGHUP, print)
        self.assertEqual(signal.getsignal(signal.SIGTERM), signal.SIG_DFL)
        self.assertIs(signal.getsignal(signal.SIGHUP), print)


if __name__ == "__main__":
    absltest.main()
