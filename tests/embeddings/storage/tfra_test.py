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

    @parameterized.parameters(
        ("default/ckpt", "user", {}),
        ("default/ckpt", "small", {}),
        ("default/ckpt", "word", {}),
        ("raw", "small", {"key_dtype": "int32"}),
        ("raw", "word", {"key_dtype": "string", "value_dtype": np.float16}),
    )
    def test_each_kind_of_file_and_type(self, path, name, types):
        ids = {
            "user": [-(2**63), -1, 0, 7, 2**40],
            "small": [-(2**31), -1, 0, 7, 2**31 - 1],
            "word": [b"", b"a", "é".encode(), b"a\0b", b"x" * 22] + [b"y" * 40] * (not types),
        }[name]
        import_tfra(layer := DynamicEmbedding(4, name=name, shards=3), SAMPLE / path, **types)
        expected, stem = np.load(SAMPLE / "expected_of_types.npz"), f"{path.split('/')[0]}_{name}"
        self.assertAllEqual(layer(ids), expected[f"{stem}_values"])
        keys, momentum = layer.items("momentum")
        self.assertEqual(keys.tolist(), sorted(ids))
        self.assertAllEqual(momentum, expected[f"{stem}_m"][[*map(ids.index, sorted(ids))]])

    def test_a_checkpoint_of_tensorflow_1(self):
        import_tfra(layer := DynamicEmbedding(4), SAMPLE / "tf1/ckpt")
        self.assertEqual([x.tolist() for x in layer.items()], [[1, 2], [[1] * 4] * 2])

    def test_wrong_types_and_lost_strings_are_refused(self):
        folder = shutil.copytree(SAMPLE, helpers.temp_dir(self) / "copy")
        keys = folder / "raw/word-parameter_mht_1of1_rank0_size1-keys"
        keys.write_bytes(b"\xa1" + keys.read_bytes()[1:])  # A string that was on the heap.
        data = folder / "default/ckpt.data-00000-of-00001"
        data.write_bytes(data.read_bytes()[:100])
        for path, name, width, types, message in (
            ("raw", "small", 4, {}, "key_dtype and value_dtype must name"),
            ("raw", "word", 4, {"key_dtype": "string", "value_dtype": "float16"}, "loses those"),
            ("default/ckpt", "user", 5, {}, "floats of width 5"),
            ("default/ckpt", "user", 4, {}, "cut short"),
        ):
            layer = DynamicEmbedding(width, name=name)
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                import_tfra(layer, folder / path, **types)
            self.assertEqual(layer.size(), 0)

    def test_a_table_is_not_taken_for_a_slot_of_another(self):
        folder = helpers.temp_dir(self)
        names = "user", "user_linear", "user_linear_Adam_m", "user_linear_Adam_v", "user_v"
        for value, name in enumerate(names):
            np.array([7]).tofile(folder / f"{name}_mht_1of1_rank0_size1-keys")
            np.float32([value]).tofile(folder / f"{name}_mht_1of1_rank0_size1-values")
        for name, value in ("user_v", 4), ("user", 0), ("user_linear", 1):
            import_tfra(layer := DynamicEmbedding(1), folder, name)
            self.assertAllEqual(layer([7]), [[value]])
            if name != "user_linear":
                self.assertRaisesRegex(ValueError, "It has none", layer.items, "velocity")
        self.assertAllEqual([layer.items(x)[1] for x in ("momentum", "velocity")], [[[2]], [[3]]])


if __name__ == "__main__":
    absltest.main()
