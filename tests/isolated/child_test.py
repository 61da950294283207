"""Calls into a child process, which may fail or die."""

import concurrent.futures
import os

import numpy as np
from absl.testing import absltest

from tests import helpers
from tests.isolated.guest import Guest
from weightbook._isolated import Child, ChildError, Crash


@helpers.quick
class ChildTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.child = self.enter_context(Child(Guest, "hello"))

    def test_arrays_and_json_come_back_whatever_is_printed(self):
        sent = {"a": helpers.normal(300, 400), "text": np.array(["é".encode(), b""], object)}
        greeting, (arrays, rest) = self.child.call("echo", [sent, [1, None, "é"]])
        self.assertEqual((greeting, rest), ("hello", [1, None, "é"]))
        np.testing.assert_array_equal(arrays["a"], sent["a"])
        self.assertEqual(arrays["text"].tolist(), sent["text"].tolist())
        self.assertCountEqual(self.child.log.splitlines(), ["Python's noise", "native noise"])

    def test_an_exception_leaves_the_child_running(self):
        before = self.child.call("describe")
        with self.assertRaisesRegex(ChildError, "no such thing"):
            self.child.call("fail")
        self.assertEqual(self.child.call("describe"), before)

    def test_after_a_crash_the_next_call_starts_another(self):
        first, _ = self.child.call("describe")
        with self.assertRaisesRegex(Crash, r"crashed \(Segmentation fault.*\). last words"):
            self.child.call("crash")
        self.assertNotIn(self.child.call("describe")[0], (first, os.getpid()))

    def test_it_loads_no_framework_and_ends_with_its_block(self):
        with Child(Guest, "") as child:
            process, frameworks = child.call("describe")
        self.assertEmpty(frameworks)
        with self.assertRaises(ProcessLookupError):
            os.kill(process, 0)

    def test_it_outlives_the_thread_that_started_it(self):
        with concurrent.futures.ThreadPoolExecutor() as threads:
            before = threads.submit(self.child.call, "describe").result()
        self.assertEqual(self.child.call("describe"), before)

    def test_a_file_in_the_working_folder_is_not_imported(self):
        folder = helpers.temp_dir(self)
        (folder / "numpy.py").write_text("raise SystemExit(3)")
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder)
        self.assertEqual(self.child.call("echo", 1), ["hello", 1])


if __name__ == "__main__":
    absltest.main()
