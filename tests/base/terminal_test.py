"""Tables and progress."""

import contextlib
import io
import os
from unittest import mock

from absl.testing import absltest

from tests import helpers
from weightbook._base import terminal

MARKUP = "[bold]a[/red] :smile:"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@helpers.quick
class TableTest(absltest.TestCase):
    def test_columns_line_up(self):
        rows = [("名前", 5, "x"), ("kernel", 1234), ("b", "", "last")]
        text = terminal.format_table(rows, ("key", "n", "note"), right=[1], indent=2)
        expected = [
            "  key        n  note",
            "  名前       5  x",
            "  kernel  1234",
            "  b             last",
        ]
        self.assertEqual(text.split("\n"), expected)

    def test_no_rows(self):
        self.assertEqual(terminal.format_table([]), "")
        self.assertEqual(terminal.format_table([], ("key", "bits")), "key  bits")

    def test_a_cell_is_plain_and_whole_in_any_environment(self):
        long = "word " * 500 + "end"
        with mock.patch.dict(os.environ, COLUMNS="20", FORCE_COLOR="1", TERM="dumb"):
            text = terminal.format_table([(MARKUP, long, "\x1b[2J\n")])
        self.assertEqual(text, f"{MARKUP}  {long}  \\x1b[2J\\n")


@helpers.quick
class ProgressTest(absltest.TestCase):
    def shown(self, stream, items, **environment):
        with (
            mock.patch.dict(os.environ, {"TERM": "xterm", "COLUMNS": "120", **environment}),
            contextlib.redirect_stdout(stream),
        ):
            self.assertEqual(list(terminal.track("Step", items, str)), items)
        return stream.getvalue()

    def test_a_log_gets_the_first_and_last_steps_and_one_every_few_seconds(self):
        with mock.patch.object(terminal, "time") as clock:
            clock.monotonic.side_effect = [0, 0, 1, 9, 9, 10, 11]
            text = self.shown(io.StringIO(), [*"abcd", "\x1b"], FORCE_COLOR="1")
        self.assertEqual(text, "Step 1/5: a\nStep 3/5: c\nStep 5/5: \\x1b\n")

    def test_a_terminal_gets_a_bar(self):
        text = self.shown(Terminal(), ["a", f"{MARKUP}\x1b[2J"])
        self.assertRegex(text, r"Step .*2/2.*━")
        self.assertIn(f"{MARKUP}\\x1b[2J", text)

    def test_no_items_show_nothing(self):
        self.assertEqual(self.shown(Terminal(), []), "")


if __name__ == "__main__":
    absltest.main()
