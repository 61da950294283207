"""What the tests of the Triton kernels share."""

import unittest
from xml.etree import ElementTree

import tensorflow as tf
from packaging.version import Version

from tests import helpers


def skip_on_old_tensorflow():
    """Skips the calling module where Triton must not be imported. Elsewhere, it has to be there."""
    if Version(tf.__version__).release < (2, 22):
        raise unittest.SkipTest("Triton needs TensorFlow 2.22.")


def assert_passes_in_subprocess(test, case, env):
    """Runs the module of the class `case`, and checks that each of the class's tests passed."""
    report = helpers.temp_dir(test) / "report.xml"
    helpers.python("-m", case.__module__, f"--xml_output_file={report}", env=env)
    passed = [
        entry.get("name").split()[0]  # The parameters follow the name.
        for entry in ElementTree.parse(report).iter("testcase")
        if entry.get("result") == "completed" and len(entry) == 0  # A failure is a child element.
    ]
    # tf.test.TestCase has a helper named test_session, which is not a test.
    expected = set(unittest.defaultTestLoader.getTestCaseNames(case)) - {"test_session"}
    test.assertNotEmpty(expected)
    test.assertCountEqual([name for name in passed if name != "test_session"], expected)
