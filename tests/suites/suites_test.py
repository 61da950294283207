"""A test that does not pass in another process fails here."""

import sys

from absl.testing import absltest, parameterized

from tests import helpers, suites

_MODULE = "tests.suites.cases"


@helpers.quick
class ProcessesTest(parameterized.TestCase):
    @parameterized.parameters(
        ("test_fails_in_its_last_case", "2 != 1"),
        ("test_fails_in_a_subtest", "Within."),
        ("test_is_skipped", "Not today."),
        ("test_ends_the_process", "The processes ended"),
        ("test_that_is_missing", "There is no"),
    )
    def test_a_failure_is_told(self, method, text):
        processes = suites.Processes([sys.executable], 1, [_MODULE], lambda _: {"WORD": "given"})
        self.addCleanup(processes.kill)
        self.assertIsNone(processes.failure_of(f"{_MODULE}:Cases.test_passes"))
        self.assertIn(text, processes.failure_of(f"{_MODULE}:Cases.{method}"))

    def test_each_method_is_listed(self):
        self.assertLen(suites.tests_in(_MODULE), 5)


if __name__ == "__main__":
    absltest.main()
