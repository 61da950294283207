"""Runs `presets.py` and `generators.py` with the real keras-hub, which needs a Keras of its own."""

import os
import pathlib
import sys
import unittest

from absl.testing import absltest

from tests import helpers, suites

HUB = pathlib.Path(sys.prefix, "hub")


@unittest.skipUnless(HUB.exists(), "It needs `make install-hub`.")
class HubTest(suites.Suite, tests=suites.tests_in("tests.hub.presets", "tests.hub.generators")):
    @classmethod
    def environment(cls, folder):
        return {"PYTHONPATH": os.pathsep.join([str(HUB), helpers.python_path()])}


if __name__ == "__main__":
    absltest.main()
