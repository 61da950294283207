"""`import_tfra`, on files that TFRA wrote."""

import pathlib
import shutil

import numpy as np
from absl.testing import absltest, parameterized

from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import DynamicEmbedding, DynamicEmbeddingOptimizer, import_tfra

SAMPLE = pathlib.Path(__file__).parent.parent / "tfra"
_VALUES = "user-parameter_mht_2of3_rank0_size1-values"
_SLOT = "user-parameter_DynamicEmbedding_user-shadow_v_mht_3of3_rank0_size1-keys"


def check_imported(test, layer):
    expected = np.load(SAMPLE / "expected.npz")
    order = np.argsort(expected["user_keys"])
    for slot, name in (None, "values"), ("momentum", "slot_m"), ("velocity", "slot_v"):
        keys, values = layer.items(slot)
        test.assertAllEqual(keys, expected["user_keys"][order])
        test.assertAllEqual(values, expected[f"user_{name}"][order])


class TfraTest(support.TestCase):
    def copied(self, inside=""):
        root = helpers.temp_dir(self) / "saved"
        return root, shutil.copytree(SAMPLE / "TFRADynamicEmbedding", root / inside)

    @parameterized.parameters(
        ("", 1), ("variables/TFRADynamicEmbedding", 3), ("TFRADynamicEmbedding-10", 5)
    )
    @helpers.quick
    def test_rows_and_slots_are_imported_and_a_new_optimizer_keeps_them(self, inside, shards):
        root, _ = self.copied(inside)
        (root / "TFRADynamicEmbedding-9").mkdir() if "-" in inside else None
        layer = DynamicEmbedding(4, shards=shards)
        layer.assign([-12345], np.ones((1, 4)))
        import_tfra(layer, root)
        DynamicEmbeddingOptimizer("adam").build(layer.weights)
        check_imported(self, layer)

    def test_one_of_several_tables_is_chosen_by_name(self):
        root, _ = self.copied()
        np.array([7]).tofile(root / "user_m-parameter_mht_1of1_rank0_size1-keys")
        np.ones(4, "float32").tofile(root / "user_m-parameter_mht_1of1_rank0_size1-values")
        with self.assertRaisesRegex(ValueError, r"one of \['user', 'user_m'\]"):
            import_tfra(DynamicEmbedding(4), root)
        import_tfra(layer := DynamicEmbedding(4, name="user"), root)
        check_imported(self, layer)
        import_tfra(layer, root, name="user_m")
        self.assertEqual(layer.items()[0].tolist(), [7])

    @parameterized.parameters(
        (lambda f: (f / _VALUES).unlink(), 4, f"{_VALUES} is missing"),
        (lambda f: [p.unlink() for p in f.glob("*_2of3_*")], 4, "2of3_rank0_size1-keys is missing"),
        (lambda f: (f / _VALUES).write_bytes(b"1234"), 4, f"{_VALUES} has 4 bytes"),
        (lambda f: (f / _SLOT).write_bytes(b"123"), 4, f"{_SLOT} has 3"),
        (lambda f: (f / _VALUES.replace("of3", "of4")).touch(), 4, "those of one save"),
        (lambda f: [p.unlink() for p in f.iterdir()], 4, "no key/value files"),
        (lambda f: None, 8, "another width"),
    )
    def test_bad_files_leave_the_table_unchanged(self, spoil, width, message):
        root, _ = self.copied()
        spoil(root)
        layer = DynamicEmbedding(width)
        layer.assign([1], np.ones((1, width)))
        with self.assertRaisesRegex((ValueError, OSError), message):
            import_tfra(layer, root)
        self.assertAllEqual(layer.items()[1], np.ones((1, width)))


if __name__ == "__main__":
    absltest.main()
