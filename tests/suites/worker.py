"""Imports the modules that it is given, and then runs the tests that `Processes` asks for."""

import functools
import importlib
import itertools
import os
import pathlib
import sys
import time
import unittest

from absl import flags

_FOLDER = pathlib.Path(os.environ["SHARED"])


@functools.cache
def prepared(module, name):
    getattr(sys.modules[module], "setUpModule", lambda: None)()
    cls = getattr(sys.modules[module], name)
    cls.setUpClass()
    return cls


def failure_of(test):
    """The text of a failure or a skip in any case of the method, or an empty one."""
    module, _, qualified = test.partition(":")
    cls = prepared(module, qualified.partition(".")[0])
    names = unittest.defaultTestLoader.getTestCaseNames(cls)
    # The cases of a parameterized method have names of their own, but its qualified name.
    cases = [cls(name) for name in names if getattr(cls, name).__qualname__ == qualified]
    for case in cases:
        result = case.run(unittest.TestResult())
        for failed, text in [*result.errors, *result.failures, *result.skipped]:
            return f"{failed} did not pass:\n{text}"
    return "" if cases else f"There is no {test}."


def main():
    flags.FLAGS.mark_as_parsed()
    for module in sys.argv[1:]:
        importlib.import_module(module)
    for number in itertools.count(1):
        request, deadline = _FOLDER / f"request-{number}", time.monotonic() + 900
        while not request.exists():
            if time.monotonic() > deadline or not _FOLDER.exists():
                sys.exit("Nobody asks for tests any more.")
            time.sleep(0.02)
        if not (test := request.read_text()):
            return
        draft = _FOLDER / f"draft-{os.getpid()}"
        draft.write_text(failure_of(test))
        draft.rename(_FOLDER / f"result-{number}-{os.getpid()}")


if __name__ == "__main__":
    main()
