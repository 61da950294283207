"""Programs and command lines that were written for the last release must keep working.

released_signatures.json holds that release's names, signatures and flags. Adding to them is
allowed. See tools/signatures.py.
"""

import argparse
import dataclasses
import enum
import json
import types

from absl.testing import absltest, parameterized

from tests import helpers
from tools import signatures

RELEASED = json.loads((helpers.ROOT / "tests/released_signatures.json").read_text("utf-8"))


@helpers.quick
class ReleasedApiTest(absltest.TestCase):
    def test_released_names_and_signatures_still_work(self):
        self.assertEmpty(list(signatures.python_changes(RELEASED["python"])))

    def test_horovods_modules_are_among_the_released_names(self):
        modules = "tensorflow", "tensorflow.keras", "tensorflow.keras.callbacks"
        self.assertContainsSubset([f"horovod.{name}" for name in modules], RELEASED["python"])

    def test_released_flags_still_work(self):
        current = signatures.command_flags()
        self.assertEmpty(list(signatures.flag_changes(RELEASED["command"], current)))


@helpers.quick
class CheckerTest(parameterized.TestCase):
    """The check fails on the changes that break a caller, and only on those."""

    def changes(self, path, old, new):
        released = {path: signatures.describe(types.SimpleNamespace(name=old), path)}
        return list(signatures.python_changes(released, types.SimpleNamespace(name=new)))

    @parameterized.named_parameters(
        ("renamed", lambda z, b=1, *, c=2, **rest: 0, 1),
        ("reordered", lambda a, c=2, b=1, **rest: 0, 1),
        ("removed", lambda a, b=1, **rest: 0, 1),
        ("made_keyword_only", lambda a, *, b=1, c=2, **rest: 0, 1),
        ("made_positional_only", lambda a, /, b=1, *, c=2, **rest: 0, 1),
        ("other_default", lambda a, b=3, *, c=2, **rest: 0, 1),
        ("default_removed", lambda a, b, *, c=2, **rest: 0, 1),
        ("required_added", lambda a, b=1, *, c=2, d, **rest: 0, 1),
        ("kwargs_removed", lambda a, b=1, *, c=2: 0, 1),
        ("optional_added", lambda a, b=1, d=4, *, c=2, e=None, **rest: 0, 0),
        ("default_added", lambda a=0, b=1, c=2, **rest: 0, 0),
    )
    def test_parameters(self, function, expected):
        self.assertLen(self.changes("name", lambda a, b=1, *, c=2, **rest: 0, function), expected)

    def test_fields_and_enum_members(self):
        with_field = dataclasses.make_dataclass("Record", ["size"])
        with_property = type("Record", (), {"size": property(len)})
        self.assertEmpty(self.changes("name.size", with_field, with_property))
        self.assertEqual(self.changes("name.size", with_field, object), ["name.size is gone"])
        old = enum.Enum("Kind", {"A": 1})
        self.assertEmpty(self.changes("name.A", old, enum.Enum("Kind", {"A": 1, "B": 2})))
        self.assertLen(self.changes("name.A", old, enum.Enum("Kind", {"A": 2})), 1)

    @parameterized.named_parameters(
        ("renamed", {"--width": {}}, 1),
        ("other_default", {"--bits": {"default": 2}}, 1),
        ("fewer_choices", {"--bits": {"choices": [2]}}, 1),
        ("made_required", {"--bits": {"required": True}}, 1),
        ("required_added", {"--bits": {}, "--size": {"required": True}}, 1),
        ("more_choices_and_flags", {"--bits": {"choices": [2, 4, 8]}, "--size": {}}, 0),
    )
    def test_flags(self, changed, expected):
        def flags(options_by_name):
            parser = argparse.ArgumentParser()
            command = parser.add_subparsers().add_parser("compress")
            for name, options in options_by_name.items():
                command.add_argument(name, **{"choices": [2, 4], "default": 4, **options})
            return signatures.flags(parser)

        changes = signatures.flag_changes(flags({"--bits": {}}), flags(changed))
        self.assertLen(list(changes), expected)


if __name__ == "__main__":
    absltest.main()
