"""Numbers as tables spell them."""

import random

from absl.testing import absltest, parameterized

from tests import helpers
from weightbook._base import numerals


def parse(*columns, may_have_decimal_comma=False):
    arrays = numerals.parse(columns, [False] * len(columns), may_have_decimal_comma)
    return [array.tolist() for array in arrays]


@helpers.quick
class NumeralsTest(parameterized.TestCase):
    @parameterized.parameters(
        ([["1,234", "2,5"]], [[1.234, 2.5]]),
        ([["1,234", "2.5"]], [[1234, 2.5]]),
        ([["1.234"], ["0,125"]], [[1234], [0.125]]),
        ([["1,5"], ["1.5", "1,234"]], [[1.5], [1.5, 1234]]),
        ([["12,34,567", "\N{MINUS SIGN}.5", "TRUE", "1E3"]], [[1234567, -0.5, 1, 1000]]),
    )
    def test_the_column_and_then_the_table_show_what_a_mark_means(self, columns, expected):
        self.assertEqual(parse(*columns, may_have_decimal_comma=True), expected)

    def test_a_point_is_in_doubt_only_where_decimal_commas_are_used(self):
        self.assertEqual(parse(["1.234"]), [[1.234]])
        with self.assertRaisesRegex(numerals.BadCell, "may be 1.234 or 1234"):
            parse(["1.234"], may_have_decimal_comma=True)

    @parameterized.parameters("", "1,234", "1,2,3", "1 2", "12 kg", "nan", "1_0", "01.02.2024")
    def test_what_is_no_certain_number_is_found(self, cell):
        with self.assertRaises(numerals.BadCell) as caught:
            parse(["1", "2"], ["3", cell])
        self.assertEqual((caught.exception.column, caught.exception.row), (1, 1))

    def test_whole_numbers_are_exact(self):
        rng = random.Random(0)
        for _ in range(100):
            numbers = [2**62 + 1, *(rng.getrandbits(rng.randint(1, 63)) for _ in range(5))]
            gap = rng.choice(["", ",", ".", " ", "'"])
            self.assertEqual(parse([f"{n:,}".replace(",", gap) for n in numbers]), [numbers])


if __name__ == "__main__":
    absltest.main()
