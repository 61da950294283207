"""Tests that cannot run in pytest's own process: they need a cluster, devices or an environment.

Each method of such a suite is one test here. The tests of a class share its processes, which the
first of them starts.
"""

import ast
import importlib.util
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time

from absl.testing import absltest

from tests import helpers

_WORKER = pathlib.Path(__file__).with_name("worker.py")
_SECONDS = 600


def tests_in(*modules):
    """`module:Class.method` for each test of some modules, which are read and not imported."""
    return [
        f"{module}:{cls.name}.{method.name}"
        for module in modules
        for cls in ast.parse(pathlib.Path(importlib.util.find_spec(module).origin).read_text()).body
        if isinstance(cls, ast.ClassDef)
        for method in cls.body
        if isinstance(method, ast.FunctionDef) and method.name.startswith("test_")
    ]


class Processes:
    """Copies of `worker.py`, all of which run each test that they are asked for."""

    def __init__(self, launcher, count, modules, environment):
        self._temporary, self._count, self._asked = tempfile.TemporaryDirectory(), count, 0
        self._folder = folder = pathlib.Path(self._temporary.name).resolve()
        env = {"PYTHONPATH": helpers.python_path(), "SHARED": str(folder), **environment(folder)}
        with (folder / "log").open("w") as log:
            self._launcher = subprocess.Popen(
                list(map(str, [*launcher, _WORKER, *modules])),
                cwd=helpers.ROOT,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _ask(self, text):
        self._asked += 1
        (self._folder / "request").write_text(text)
        (self._folder / "request").rename(self._folder / f"request-{self._asked}")

    def _log(self):
        return (self._folder / "log").read_text(errors="replace")[-6000:]

    def failure_of(self, test):
        """What went wrong in the first process that did not pass the test, or None."""
        self._ask(test)
        deadline = time.monotonic() + _SECONDS
        while time.monotonic() < deadline:
            running = self._launcher.poll() is None
            results = [path.read_text() for path in self._folder.glob(f"result-{self._asked}-*")]
            if any(results):
                return next(filter(None, results))
            if len(results) == self._count:
                return None
            if not running:
                return f"The processes ended:\n{self._log()}"
            time.sleep(0.02)
        return f"There was no result in {_SECONDS} s:\n{self._log()}"

    def stop(self):
        """Lets the processes end by themselves, as a user's would."""
        self._ask("")
        try:
            if self._launcher.wait(_SECONDS):
                raise AssertionError(f"The processes did not end well:\n{self._log()}")
        finally:
            self.kill()

    def kill(self):
        if self._launcher.poll() is None:
            os.killpg(self._launcher.pid, signal.SIGTERM)  # A launcher passes it on.
            self._launcher.wait()
        self._temporary.cleanup()


class Suite(absltest.TestCase):
    """A subclass has a test for each of `tests`, which come from `tests_in`.

    Each must pass in all of the `count` processes, and a skip is a failure.
    """

    first = ()  # Modules that a process imports before those of the tests.
    count = 1
    _processes = None

    def __init_subclass__(cls, tests=(), quick=(), **kwargs):
        super().__init_subclass__(**kwargs)
        cls._modules = list(dict.fromkeys(test.partition(":")[0] for test in tests))
        for test in tests:
            owner, _, method = test.partition(":")[2].partition(".test_")

            def run(self, test=test):
                self._run(test)

            run.__name__ = f"test_{owner.removesuffix('Test')}_{method}"
            setattr(cls, run.__name__, helpers.quick(run) if test in quick else run)

    @classmethod
    def launcher(cls):
        """The command that goes before a script."""
        return [sys.executable]

    @classmethod
    def environment(cls, folder):
        return {}

    def _run(self, test):
        cls = type(self)
        if cls._processes is None:
            modules = [*cls.first, *cls._modules]
            cls._processes = Processes(cls.launcher(), cls.count, modules, cls.environment)
        if failure := cls._processes.failure_of(test):
            # The processes may be out of step now, so the next test gets new ones.
            cls._processes.kill()
            cls._processes = None
            self.fail(failure)

    @classmethod
    def tearDownClass(cls):
        processes, cls._processes = cls._processes, None
        if processes:
            processes.stop()
        super().tearDownClass()
