"""Runs one test file for Bazel, under pytest, so that `conftest.py` applies as in `make test`."""

import os
import sys

import pytest

if __name__ == "__main__":
    # Bazel sets this, and a script that a test starts would then not find its neighbours.
    os.environ.pop("PYTHONSAFEPATH", None)
    report = f"--junitxml={os.environ['XML_OUTPUT_FILE']}"
    sys.exit(pytest.main([*sys.argv[1:], report, "-p", "no:cacheprovider"]))
