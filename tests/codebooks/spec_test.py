"""`Spec` and `decode`, on random codebooks, against the reference in examples.py."""

import dataclasses
import doctest
import tracemalloc
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

from tests import helpers
from tests.codebooks.examples import KINDS, random_codebook, reference_size, reference_values
from weightbook import _codebooks
from weightbook._base import packing
from weightbook._codebooks import NUMPY, Codebook, blockwise, ops


def examples(kind):
    return (random_codebook(kind, seed) for seed in range(25))


def bits_of(array):
    return array.dtype, array.shape, array.tobytes()


class WithKernel(ops.NumPyOps):
    calls = 0

    def look_up(self, table, indices, axis):
        self.calls += 1
        along = [n if a in (axis or ()) else 1 for a, n in enumerate(indices.shape)]
        return np.take_along_axis(table.reshape(*along, -1), indices[..., None], -1)[..., 0]


class LikeAGraph(ops.NumPyOps):
    def unpack(self, field, shape):
        numbers = (field.packed[:, None] >> np.arange(0, 8, field.width)) % 2**field.width
        return numbers.ravel()[: np.prod(shape)].reshape(shape)

    def join_channels(self, parts, order):
        return np.concatenate(parts, 1)[:, order]


@helpers.quick
@parameterized.parameters(*KINDS)
class SpecTest(parameterized.TestCase):
    def test_all_ops_decode_to_the_same_bits(self, kind):
        for book in examples(kind):
            with_kernel = WithKernel()
            for values in [
                book.dense(),
                _codebooks.decode(book.spec, book.arrays, NUMPY),
                _codebooks.decode(book.spec, book.arrays, with_kernel),
                _codebooks.decode_in_graph(book, _codebooks.index_fields(book), LikeAGraph()),
            ]:
                self.assertEqual(bits_of(values), bits_of(reference_values(book)))
            self.assertEqual(with_kernel.calls, 1)

    def test_blocks_of_any_size_cover_the_weight_in_order(self, kind):
        for book in examples(kind):
            expected, stream = reference_values(book), packing.pack(book.indices, book.bits)
            indices = blockwise.PackedIndices(stream, book.bits, book.indices.shape)
            for size in 3, 20, 100:
                with mock.patch.object(blockwise, "BLOCK_SIZE", size):
                    self.assertEqual(bits_of(book.dense()), bits_of(expected))
                    found = list(_codebooks.decode_blocks(book.with_arrays(indices=indices)))
                self.assertEqual(b"".join(part.tobytes() for _, part in found), expected.tobytes())
                for block, part in found:
                    self.assertLessEqual(part.size, size)
                    self.assertEqual(part.tobytes(), expected.ravel()[block.flat].tobytes())

    def test_decoding_makes_no_temporary_as_large_as_the_weight(self, kind):
        book = random_codebook(kind, 3, ["float32"], (2000, 2000))
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        size = book.dense().nbytes
        self.assertLess(tracemalloc.get_traced_memory()[1], 1.3 * size)

    def test_the_spec_lists_the_arrays_and_their_size(self, kind):
        for book in examples(kind):
            self.assertEqual(
                {role: (array.shape, array.dtype) for role, array in book.spec.arrays().items()},
                {role: (array.shape, array.dtype.name) for role, array in book.arrays.items()},
            )
            self.assertEqual(book.nbytes, reference_size(book))

    def test_a_codebook_is_made_again_from_its_spec_and_arrays(self, kind):
        for book in examples(kind):
            wider = {
                role: array.astype("float64") if array.dtype.kind == "f" else array
                for role, array in book.arrays.items()
            }
            again = Codebook.from_arrays(book.spec, wider)
            self.assertLen({again.spec, book.spec}, 1)
            self.assertEqual(bits_of(again.centroids), bits_of(book.centroids))
            for role, array in book.arrays.items():
                self.assertEqual(bits_of(again.arrays[role]), bits_of(array))

    def test_the_table_of_some_channels(self, kind):
        for book in examples(kind):
            channels = np.array([book.spec.channels - 1, 0, 0])
            whole = book.spec.channel_table(book.arrays, NUMPY)
            some = book.spec.channel_table(book.arrays, NUMPY, channels)
            self.assertEqual(bits_of(some), bits_of(whole if kind == "tensor" else whole[channels]))

    def test_column_factors_can_be_removed(self, kind):
        for book in examples(kind):
            spec, arrays = book.spec, book.arrays
            expected = _codebooks.decode(
                dataclasses.replace(spec, column_factors=False), arrays, NUMPY
            )
            found = spec.remove_column_factors(arrays, book.dense(), NUMPY)
            np.testing.assert_allclose(found.astype("f8"), expected.astype("f8"), 1e-4, 1e-3)


@helpers.quick
class DocstringsTest(absltest.TestCase):
    def test_the_examples_in_spec_py(self):
        self.assertEqual(doctest.testmod(_codebooks.spec, extraglobs={"np": np}), (0, 7))


if __name__ == "__main__":
    absltest.main()
