"""The tensor of an entropy-coded weight, on random integers."""

import numpy as np
from absl.testing import absltest, parameterized

from tests import helpers
from weightbook import _codebooks
from weightbook._base.damage import reporting_damage
from weightbook._packed_file import coded


def codebook_of(integers, axis, rng=None):
    """With scales of one, or with random ones from `rng`."""
    spec = _codebooks.Spec.of(_codebooks.CODED, integers.shape, "float32", axis)
    scales, columns = np.ones(spec.scales_shape), np.zeros((2, spec.size // spec.channels))
    columns[0] = 1
    if rng is not None:
        scales, columns = rng.uniform(0.1, 2, scales.shape), rng.normal(size=columns.shape)
    arrays = {"grid_scales": scales.astype("f4"), "columns": columns.astype("f4")}
    return _codebooks.Codebook.from_arrays(spec, arrays | {"indices": np.uint8(integers + 128)})


def random_codebook(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([1, 2, 7, 40], rng.integers(2, 4)).tolist())
    first = int(rng.integers(len(shape)))
    axis = tuple(range(first, int(rng.integers(first, len(shape))) + 1))
    spread = rng.choice([0, 0.2, 1, 100]) * np.exp(rng.normal(size=shape[-1]))
    return codebook_of(np.rint(rng.normal(size=shape) * spread).clip(-127, 127), axis, rng)


@helpers.quick
class CodedTest(parameterized.TestCase):
    def test_the_arrays_come_back_bit_for_bit(self):
        for seed in range(150):
            book = random_codebook(seed)
            found = coded.decode_coded("w", book.spec, coded.encode_coded(book))
            for role, array in book.arrays.items():
                np.testing.assert_array_equal(found[role], array, f"{seed} {role}", strict=True)

    @parameterized.parameters(0.3, 1, 8)
    def test_the_size_is_close_to_the_entropy(self, spread):
        rng = np.random.default_rng(0)
        by_channel, by_column = np.exp(rng.normal(size=(2, 600)) / 2)
        deviations = spread * np.outer(by_channel, by_column)
        integers = np.rint(rng.laplace(size=deviations.shape) * deviations).clip(-127, 127)
        # The exact probability of each integer, which only the maker of the data can know.
        beyond = np.exp(-(np.abs(integers) + 0.5) / deviations)
        chances = np.where(integers == 0, 1 - beyond, beyond * np.expm1(1 / deviations) / 2)
        book = codebook_of(integers, (0,))
        tensor = coded.encode_coded(book)
        self.assertBetween(8 * tensor.size / -np.log2(chances).sum(), 0.99, 1.04)
        found = coded.decode_coded("w", book.spec, tensor)
        np.testing.assert_array_equal(found["indices"], book.indices)

    def test_zeros_fit_into_the_room_for_no_bits(self):
        for shape in (1, 1), (3, 5000), (5000, 3), (700, 700):
            book = codebook_of(np.zeros(shape), (0,))
            self.assertLessEqual(coded.encode_coded(book).size, coded.coded_bytes(book.spec, 0))

    def test_forged_bytes_give_a_weight_or_a_short_error(self):
        rng = np.random.default_rng(0)
        book = codebook_of(np.rint(3 * rng.normal(size=(40, 40))), (0,), rng)
        tensor, refused = coded.encode_coded(book), 0
        for _ in range(300):
            forged = tensor[: rng.choice([len(tensor), rng.integers(1, len(tensor))])].copy()
            forged[rng.integers(len(forged), size=2)] = rng.integers(256, size=2)
            try:
                with reporting_damage("file"):
                    found = coded.decode_coded("w", book.spec, forged)
                self.assertEqual(found["indices"].shape, (40, 40))
            except ValueError as error:
                self.assertStartsWith(str(error), "file is damaged")
                refused += 1
        self.assertGreater(refused, 200)

    def test_a_few_bytes_cannot_claim_a_huge_shape(self):
        tensor = coded.encode_coded(codebook_of(np.zeros((8, 8)), (0,)))
        refused = self.assertRaisesRegex(ValueError, "claims the shape")
        with refused, reporting_damage("file"):
            coded.decode_coded(
                "w", _codebooks.Spec.of(_codebooks.CODED, (10**6, 10**6), "float32", (0,)), tensor
            )


if __name__ == "__main__":
    absltest.main()
