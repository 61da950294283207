"""Tables and progress."""

import contextlib
import io
import os
import sys
import threading
import time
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
    def shown(self, stream, items, clock=None, show=True, **environment):
        """With a mock `clock`, each item takes four seconds."""
        seen = []
        if clock:
            clock.monotonic.side_effect = lambda: 4 * len(seen)
        with (
            mock.patch.dict(os.environ, {"TERM": "xterm", "COLUMNS": "120", **environment}),
            contextlib.redirect_stdout(stream),
        ):
            for item in terminal.track("Step", items, str, show=show):
                seen.append(item)
        self.assertEqual(seen, items)
        return stream.getvalue()

    def test_a_log_gets_the_first_and_last_steps_and_one_every_few_seconds(self):
        with mock.patch.object(terminal, "time") as clock:
            text = self.shown(io.StringIO(), [*"abcd", "\x1b"], clock, FORCE_COLOR="1")
        lines = "Step 1/5: a", "Step 3/5: c, about 12 s left", "Step 5/5: \\x1b, about 4 s left"
        self.assertEqual(text.splitlines(), list(lines))

    def test_by_default_a_slow_job_is_shown_only_if_someone_is_watching(self):
        with mock.patch.object(terminal, "time") as clock:
            self.assertIn("about 4 s left", self.shown(Terminal(), [*"abc"], clock, show=None))
            self.assertEqual(self.shown(io.StringIO(), [*"abc"], clock, show=None), "")
            with mock.patch.dict(sys.modules, ipykernel=mock.Mock()):
                self.assertIn("left", self.shown(io.StringIO(), [*"abc"], clock, show=None))
        self.assertEqual(self.shown(Terminal(), [*"abc"], show=None), "")

    def test_a_terminal_gets_a_bar(self):
        text = self.shown(Terminal(), ["a", f"{MARKUP}\x1b[2J"])
        self.assertRegex(text, r"Step .*2/2.*━")
        self.assertIn(f"{MARKUP}\\x1b[2J", text)

    def test_no_items_show_nothing(self):
        self.assertEqual(self.shown(Terminal(), []), "")

    @mock.patch.object(terminal, "_LONGEST_SILENCE", 0.01)
    def test_a_silent_step_shows_signs_of_life_until_it_ends(self):
        with contextlib.redirect_stdout(output := io.StringIO()):
            threads, deadline = threading.active_count(), time.monotonic() + 30
            with terminal.signs_of_life():
                while output.getvalue().count("\n") < 2 and time.monotonic() < deadline:
                    time.sleep(0.01)
        self.assertRegex(output.getvalue(), r"^(Still working, after \d+ s\n){2,}$")
        self.assertLessEqual(threading.active_count(), threads)


if __name__ == "__main__":
    absltest.main()
