"""A base class for the tests of commands."""

import contextlib
import io
import os
import warnings

from keras import layers

import _weightbook_main
from tests import helpers


class CommandTestCase(helpers.TestCase):
    """Runs in a new folder that has `self.model` as model.keras."""

    def setUp(self):
        super().setUp()
        self.directory = helpers.temp_dir(self)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.directory)
        stack = layers.Dense(50, "relu", name="hidden"), layers.Dense(30, name="out")
        self.model, self.x = helpers.sequential((40,), *stack), helpers.normal(20, 40)
        self.model.save("model.keras")

    def run_command(self, line, status=0):
        """Runs it in this process, which spares loading TensorFlow again."""
        out, err = io.StringIO(), io.StringIO()
        warnings.simplefilter("always")
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            self.assertEqual(_weightbook_main.main(line.split()), status, err.getvalue())
        return err.getvalue() if status else out.getvalue() + err.getvalue()
