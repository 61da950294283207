"""What the tests of the Triton kernels share."""

import unittest

import tensorflow as tf
from packaging.version import Version


def skip_on_old_tensorflow():
    """Skips the calling module where Triton must not be imported. Elsewhere, it has to be there."""
    if Version(tf.__version__).release < (2, 22):
        raise unittest.SkipTest("Triton needs TensorFlow 2.22.")
