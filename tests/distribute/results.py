"""Checks the results of tests that ran in another process, from the XML file of absltest."""

import ast
import importlib.util
import pathlib
import re
from xml.etree import ElementTree


def tests_in(module):
    """`Class.test_method` for each test of a module. Importing it would create a strategy."""
    source = pathlib.Path(importlib.util.find_spec(module).origin).read_text()
    return [
        f"{cls.name}.{method.name}"
        for cls in ast.parse(source).body
        if isinstance(cls, ast.ClassDef)
        for method in cls.body
        if isinstance(method, ast.FunctionDef) and method.name.startswith("test_")
    ]


def assert_passed(test, xml_file, expected, skipped=()):
    """Every case of every expected test passed, except that those in `skipped` were skipped."""
    outcomes = {}
    for case in ElementTree.parse(xml_file).iter("testcase"):
        name = f"{case.get('classname').rpartition('.')[2]}.{case.get('name')}"
        # The name of a parameterized case continues that of its method.
        methods = [m for m in expected if re.match(rf"{m}(\d*$|\d+ |_)", name)]
        failed = case.find("failure") is not None or case.find("error") is not None
        outcome = "failed" if failed else "passed" if case.get("status") == "run" else "skipped"
        if not name.endswith(".test_session"):  # A helper of tf.test.TestCase.
            outcomes.setdefault(max(methods, key=len, default=name), set()).add(outcome)
    test.assertNotEmpty(expected)
    test.assertEqual(outcomes, {m: {"skipped" if m in skipped else "passed"} for m in expected})
