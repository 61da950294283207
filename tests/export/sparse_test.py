"""The packed file spends about their entropy on the zeros of a pruned weight."""

import json

import numpy as np
import safetensors.numpy
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.export import packed_test
from weightbook import _packed_file, _report
from weightbook._base import damage
from weightbook._packed_file import sparse
from weightbook.export._packed.sizes import packed_bytes


def entropy(share):
    return -share * np.log2(share) - (1 - share) * np.log2(1 - share)


def pruned(share=0.8, **options):
    model = helpers.sequential((512,), layers.Dense(256, name="d"))
    model = wb.pruning.prune_low_magnitude(model, wb.pruning.ConstantSparsity(share, 0), **options)
    model(np.zeros((1, 512)), training=True)
    return model


@helpers.quick
class SparseTest(helpers.TestCase):
    def saved(self, model, **options):
        """The kernel's tensors, once the file is known to give the model's values."""
        self.path = helpers.temp_dir(self) / "model.safetensors"
        wb.export.save_packed(model, self.path, **options)
        x = np.eye(512, dtype="float32")
        self.assertAllEqual(wb.read_packed(self.path)["d/kernel"], model(x))
        self.assertAllEqual(packed_test.documented_reader()(self.path)["d/kernel"], model(x))
        self.assertEqual(packed_bytes(model) == self.path.stat().st_size, not options)
        tensors = safetensors.numpy.load_file(self.path).items()
        return {name.partition(":")[2]: t for name, t in tensors if name.startswith("d/kernel")}

    @parameterized.parameters(
        (0.5, {}, 1),
        (0.8, {}, entropy(0.8)),
        (0.95, {}, entropy(0.95)),
        (0.5, {"sparsity_m_by_n": (2, 4)}, np.log2(6) / 4),
        (0.75, {"block_size": (1, 4)}, entropy(0.75) / 4),
    )
    def test_the_mask_is_near_its_entropy(self, share, options, bits):
        tensors = self.saved(pruned(share, **options))
        self.assertEqual(tensors["values"].size, round(512 * 256 * (1 - share)))
        self.assertBetween(8 * tensors["mask"].size / (512 * 256), 0.99 * bits, 1.1 * bits)

    def test_only_the_other_values_have_indices(self):
        clustered = wb.cluster_weights(pruned(0.75), 5)
        self.assertEqual(self.saved(clustered)["indices"].size, 512 * 256 // 4 * 3 // 8)
        coded = sum(t.nbytes for t in self.saved(clustered, entropy_coding=True).values())
        self.assertLess(8 * coded / (512 * 256), 1.03 * (entropy(0.75) + 2 / 4))

    def test_inspect_shows_the_zeros_and_a_loaded_model_keeps_them(self):
        self.saved(pruned(0.75))
        summary = _report.summary_of_packed_file(str(self.path))
        self.assertEqual([row[-1] for row in summary.table()], ["zeros", "75.0%", "-", "74.9%"])
        self.assertEqual(json.loads(json.dumps(summary.as_json()))["weights"][0]["sparsity"], 0.75)
        self.assertBetween(summary.ratio, 3.5, 4)
        loaded = wb.export.load_packed(self.path, clustered=True)
        helpers.train(loaded, helpers.normal(4, 512), steps=1)
        self.assertEqual(wb.pruning.sparsity(self.reloaded(loaded)), {"d/kernel": 0.75})

    def test_forged_fields_are_refused(self):
        book = wb.clustering.codebooks(wb.cluster_weights(pruned(), 5))["d/kernel"]
        fields, tensors = _packed_file.encode_codebook(
            book, _packed_file.Rounded(book.centroids), False
        )
        entry = {"key": "k", "shape": [512, 256], "dtype": "float32"} | fields
        entry, tensors = sparse.without_zeros(entry, tensors, book, False)
        self.assertAllEqual(sparse.decode_weight(entry, tensors).dense(), book.dense())
        forgeries = {"shape": [2**20, 2**20], "mask_axis": 2, "width": 4, "zero_index": 7}
        for name, value in forgeries.items():
            with self.assertRaises(damage.Damaged):
                sparse.decode_weight(entry | {name: value}, tensors)


if __name__ == "__main__":
    tf.test.main()
