"""Runs the `>>>` examples in the docstrings of the public functions and classes.

There is one test for each name, so `pytest tests/docstrings_test.py -k save_packed` tries one.
Each example runs in an empty temporary folder, after `public_api.EXAMPLE_SETUP`. In the
expected output, `...` matches any text, and any run of white space matches any other.
"""

import doctest
import inspect
import os

import keras
from absl.testing import absltest, parameterized

from tests import helpers
from tools import public_api

_OPTIONS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def _given_names():
    # An example must print the same whichever tests ran before it.
    keras.utils.clear_session(free_memory=False)
    # Keras asks for the module of any class that an example defines.
    names = {"__name__": "__main__"}
    exec(public_api.EXAMPLE_SETUP, names)
    return names


def _docstrings(name, value):
    """The docstring of a function, or those of a class and its methods, by name."""
    members = public_api.members(value) if inspect.isclass(value) else {}
    owners = {name: value} | {f"{name}.{key}": member for key, member in members.items()}
    return {key: owner.__doc__ for key, owner in owners.items() if ">>>" in (owner.__doc__ or "")}


class DocstringsTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (name, name, value) for name, value in public_api.functions_and_classes().items()
    )
    def test_of(self, name, value):
        docstrings = _docstrings(name, value)
        self.assertIn(name, docstrings, "Every public function and class needs an example.")
        for owner, docstring in docstrings.items():
            self.run_example(owner, docstring)

    def run_example(self, name, docstring):
        example = doctest.DocTestParser().get_doctest(docstring, _given_names(), name, None, None)
        folder = helpers.temp_dir(self)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder)
        report = []
        runner = doctest.DocTestRunner(verbose=False, optionflags=_OPTIONS)
        if runner.run(example, out=report.append).failed:
            self.fail("".join(report))


if __name__ == "__main__":
    absltest.main()
