"""The bytes of a packed file, on random codebooks."""

import types
from unittest import mock

import numpy as np
import safetensors
from absl.testing import absltest, parameterized

from tests import helpers
from tests.codebooks.examples import KINDS, random_codebook, reference_size, reference_values
from weightbook import _codebooks, _packed_file
from weightbook._base.damage import reporting_damage
from weightbook._packed_file import manifest, nesting
from weightbook._packed_file import writer as packed_writer


def encoded(book, key="w", codebook_dtype=None, entropy_coding=False):
    """A weight's entry and tensors."""
    variable = types.SimpleNamespace(shape=book.indices.shape, dtype=book.centroids.dtype.name)
    centroids = _packed_file.round_centroids(key, book.centroids, codebook_dtype)
    fields, tensors = _packed_file.encode_codebook(book, centroids, entropy_coding)
    return manifest.new_entry(key, variable) | fields, tensors


@helpers.quick
class PackedFileTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.path = helpers.temp_dir(self) / "weights.safetensors"

    def assertRefused(self, entry, tensors, cause=""):
        refused = self.assertRaisesRegex(ValueError, f"file is damaged: {cause}")
        with refused, reporting_damage("file"):
            _packed_file.decode_weight(entry, tensors)

    @parameterized.product(
        kind=KINDS, codebook_dtype=[None, "float16", "int8"], entropy_coding=[False, True]
    )
    def test_weights_come_back_bit_for_bit(self, kind, codebook_dtype, entropy_coding):
        writer, expected, encodings = _packed_file.PackedWriter(), {}, set()
        # Deflate pays only for a weight of some size, with indices that are not evenly spread.
        large = random_codebook(kind, 0, shape=(30, 40))
        large.indices[np.random.default_rng(0).random((30, 40)) < 0.9] = 0
        for i, book in enumerate([large, *(random_codebook(kind, seed) for seed in range(10))]):
            entry, tensors = encoded(book, f"layer:{i}/w", codebook_dtype, entropy_coding)
            writer.add_weight(entry, tensors)
            encodings.add(entry["encoding"])
            if book.grid is None:  # A grid stores no centroids.
                rounded = _packed_file.round_centroids("w", book.centroids, codebook_dtype).values()
                book = book.with_arrays(centroids=book.spec.from_table(rounded))
            expected[entry["key"]] = reference_values(book)
        writer.write(str(self.path))
        self.assertEqual(any("deflate" in name for name in encodings), entropy_coding)
        self.assertEqual(
            [
                (k, v.dtype, v.shape, v.tobytes())
                for k, v in _packed_file.read_packed(self.path).items()
            ],
            [(k, v.dtype, v.shape, v.tobytes()) for k, v in expected.items()],
        )

    @parameterized.parameters(*KINDS)
    def test_the_spec_lists_the_tensors_that_are_written(self, kind):
        for book in (random_codebook(kind, seed) for seed in range(25)):
            _, tensors = encoded(book)
            self.assertEqual(
                {role: (a.shape, a.dtype) for role, a in book.spec.packed_arrays().items()},
                {role: (tensor.shape, tensor.dtype.name) for role, tensor in tensors.items()},
            )
            self.assertEqual(sum(t.nbytes for t in tensors.values()), reference_size(book))

    @parameterized.parameters(False, True)
    def test_the_size_is_exact_and_the_bound_holds(self, nests):
        self.enter_context(
            mock.patch.object(nesting, "saves_enough", lambda saving, _: nests and saving > 0)
        )
        writer, largest = _packed_file.PackedWriter(), 10**7
        writer.add_architecture('{"name": "model"}')
        for data in np.array(True), np.arange(3), np.zeros((0, 2), "f2"), np.ones(999, "i1"):
            writer.add_asset(_packed_file.Asset(0, "vocabulary", False, data))
        bound = writer.bound(largest)
        for seed in range(24):
            book = random_codebook(KINDS[seed % len(KINDS)], seed)
            # JSON can write each of these characters in more than one way.
            entry, tensors = encoded(book, f'"é\\\n\x7f\N{GRINNING FACE}/{seed}'[seed % 7 :])
            writer.add_weight(entry, tensors)
            writer.write(str(self.path))
            bound += _packed_file.weight_bound(entry, book.spec.packed_arrays(), largest)
            self.assertEqual(writer.size(), self.path.stat().st_size)
            self.assertBetween(bound - writer.size(), 0, bound if nests else 200 * (seed + 2))

    @helpers.quick
    def test_a_grid_cannot_claim_other_integers_than_it_has(self):
        grid, integers = _codebooks.Grid(np.ones((1, 4), "f4")), np.arange(-8, 8, dtype="f4")
        book = _codebooks.Codebook(
            integers, np.arange(16, dtype="u1").reshape(4, 4), (1,), grid=grid
        )
        entry, tensors = encoded(book)
        for clusters, message in (15, "beyond its centroids"), (14, "claims 14"), (16.0, "claims"):
            with self.assertRaisesRegex(ValueError, message), reporting_damage("file"):
                _packed_file.decode_weight(entry | {"clusters": clusters}, tensors)

    def write_many(self):
        """A file of 60 small weights, a large one and a bfloat16 one. Gives their values."""
        books = [random_codebook(KINDS[seed % len(KINDS)], seed) for seed in range(60)]
        books.append(random_codebook(KINDS[0], 0, shape=(300, 400)))
        books.append(_codebooks.Codebook(books[0].centroids.astype("bfloat16"), books[0].indices))
        writer = _packed_file.PackedWriter()
        for i, book in enumerate(books):
            writer.add_weight(*encoded(book, f"layer_{i}/kernel"))
        writer.write(str(self.path))
        return list(map(reference_values, books))

    def test_many_small_weights_are_nested(self):
        expected = self.write_many()
        found = _packed_file.read_packed(self.path).values()
        self.assertEqual([v.tobytes() for v in found], [v.tobytes() for v in expected])
        with safetensors.safe_open(self.path, "numpy") as file:
            self.assertEqual(file.metadata(), {"weightbook": '{"version":6}'})
            self.assertContainsSubset(["folded", "layer_60/kernel:indices"], file.keys())

    def test_no_damage_to_a_nested_file_goes_unnoticed(self):
        expected, rng = [v.tobytes() for v in self.write_many()], np.random.default_rng(0)
        intact, refused = self.path.read_bytes(), 0
        for position in rng.integers(min(len(intact), 12_000), size=100):
            damaged = bytearray(intact)
            damaged[position] ^= 1 << rng.integers(8)
            self.path.write_bytes(damaged)
            try:
                found = _packed_file.read_packed(self.path).values()
                self.assertEqual([v.tobytes() for v in found], expected)
            except ValueError as error:
                self.assertIn(str(self.path), str(error))
                refused += 1
        self.assertGreater(refused, 90)

    def test_a_nested_file_inflates_only_so_far(self):
        self.write_many()
        with (
            mock.patch.object(packed_writer, "MAX_INFLATED_BYTES", 1000),
            self.assertRaisesRegex(ValueError, "damaged: its nested tensors do not end"),
        ):
            _packed_file.read_packed(self.path)

    @parameterized.parameters(*KINDS)
    def test_a_tensor_that_is_missing_or_does_not_fit_the_spec_is_refused(self, kind):
        entry, tensors = encoded(random_codebook(kind, 1, shape=(30, 40)))
        for role, tensor in tensors.items():
            changes = [tensors | {role: tensor[None]}]
            if role != "columns":  # Those are optional.
                changes.append({other: t for other, t in tensors.items() if other != role})
            if role != "centroids":  # Those may have any length and type.
                changes += [tensors | {role: t} for t in (tensor[:-1], tensor.astype("f8"))]
            for changed in changes:
                self.assertRefused(entry, changed)

    def test_a_channel_in_a_group_that_does_not_exist_is_refused(self):
        grouping = _codebooks.Grouping(np.uint8([0, 1, 2]), (1, 1, 1), np.ones(3, "f2"))
        book = _codebooks.Codebook(np.ones((3, 2), "f4"), np.zeros((3, 5), "u1"), (0,), grouping)
        entry, tensors = encoded(book)
        tensors["groups"][:] = 255
        self.assertRefused(entry, tensors, "the groups of w do not fit it")


if __name__ == "__main__":
    absltest.main()
