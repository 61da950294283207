"""What `suites_test.py` runs. Most of it must fail."""

import os

from absl.testing import absltest, parameterized


class Cases(parameterized.TestCase):
    @parameterized.parameters(1, 2)
    def test_passes(self, number):
        self.assertEqual(os.environ["WORD"], "given")

    @parameterized.parameters(1, 2)
    def test_fails_in_its_last_case(self, number):
        self.assertEqual(number, 1)

    def test_fails_in_a_subtest(self):
        with self.subTest():
            self.fail("Within.")

    @absltest.skip("Not today.")
    def test_is_skipped(self):
        self.fail()

    def test_ends_the_process(self):
        os._exit(0)
