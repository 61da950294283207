"""Grouped codebooks in training, and through every exporter."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.compression import subjects
from tests.compression.subjects import IDS
from tests.export import packed_test, runtimes
from weightbook import _packed_file
from weightbook._base.damage import reporting_damage
from weightbook.clustering import codebooks
from weightbook.compression import Plan, plan_of
from weightbook.export import _reading
from weightbook.export._packed import saving


class GroupedTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.model, self.directory = subjects.grouped(self), helpers.temp_dir(self)
        self.expected, self.path = self.model(IDS), self.directory / "model.safetensors"

    def sizes(self, model):
        return [item.content.nbytes for item in _reading.read(model)]

    def test_frequent_rows_get_more_bits(self):
        grouping = codebooks(self.model)["embed/embeddings"].grouping
        widths = np.take(grouping.bits, grouping.groups)
        self.assertEqual(widths.mean(), 2.5)
        self.assertGreater(widths[1:4].min(), np.median(widths))

    def test_training_starts_where_calibration_ended_and_keeps_the_size(self):
        before, sizes = codebooks(self.model), self.sizes(self.model)
        for key, book in before.items():
            self.assertAllEqual(helpers.by_key(self.model)[key], book.dense())
        losses = helpers.train(self.model, IDS, 8, keras.optimizers.Adam(0.02))
        self.assertLess(losses[-1], losses[0])
        self.assertEqual(self.sizes(self.model), sizes)
        stripped = helpers.by_key(wb.strip_clustering(self.model))
        for key, book in codebooks(self.model).items():
            self.assertNotAllEqual(book.indices, before[key].indices)
            self.assertNotAllEqual(book.centroids, before[key].centroids)
            self.assertAllEqual(stripped[key], book.dense())
        wb.export.save_packed(self.model, self.path)
        self.assertAllClose(wb.export.load_packed(self.path)(IDS), self.model(IDS), atol=1e-5)

    @parameterized.parameters({}, {"codebook_dtype": "int8"})
    def test_packed(self, **options):
        wb.export.save_packed(self.model, self.path, **options)
        loaded = wb.export.load_packed(self.path)
        self.assertSameBits(loaded, wb.strip_clustering(self.model))
        by_numpy = packed_test.documented_reader()(self.path)
        self.assertAllClose(list(by_numpy.values()), loaded.get_weights(), 0, 0)
        again = wb.export.load_packed(self.path, clustered=True)
        self.assertEqual(plan_of(again), Plan(subjects.PLAN))
        self.assertEqual(
            wb.clustering.report(again).clustered, wb.clustering.report(self.model).clustered
        )
        self.assertSameBits(wb.strip_clustering(again), loaded)

    def test_entropy_coding(self):
        model = packed_test.one_kernel(
            helpers.normal(300, 8) * (helpers.normal(300, 8, seed=1) > 1)
        )
        clustered = wb.compress(model, plan={"d/kernel": {"bits": 3.5}})
        wb.export.save_packed(clustered, self.path, entropy_coding=True)
        self.assertIn(b"grouped+deflate", self.path.read_bytes())
        expected = codebooks(clustered)["d/kernel"].dense()
        self.assertAllEqual(wb.export.load_packed(self.path).weights[0], expected)
        self.assertAllEqual(packed_test.documented_reader()(self.path)["d/kernel"], expected)

    def test_a_stripped_or_loaded_model_keeps_its_groups_until_it_changes(self):
        wb.export.save_packed(self.model, self.path)
        for plain in wb.strip_clustering(self.model), wb.export.load_packed(self.path):
            self.assertEqual(self.sizes(plain)[:3], self.sizes(self.model)[:3])
            plain.weights[0].assign_add(helpers.normal(40, 8))
            self.assertAllEqual(next(_reading.read(plain)).content, plain.weights[0])

    def test_checkpoint(self):
        prefix = wb.export.save_checkpoint(self.model, self.directory / "checkpoint")
        helpers.train(self.model, IDS, 1)
        for target in self.model, subjects.lookup_model():
            wb.export.restore_checkpoint(target, prefix)
            self.assertAllClose(target(IDS), self.expected, atol=1e-6)
        other = wb.compress(subjects.lookup_model(), plan={"embed/embeddings": {"bits": 4.5}})
        with self.assertRaisesRegex(ValueError, "has other groups"):
            wb.export.restore_checkpoint(other, prefix)

    def test_saved_model(self):
        wb.export.save_saved_model(self.model, self.directory / "saved")
        served = tf.saved_model.load(str(self.directory / "saved"))
        self.assertAllClose(served.serve(IDS), self.expected, atol=1e-6)

    def test_litert(self):
        with helpers.packing_everything():
            report = wb.export.save_litert(self.model, path := self.directory / "model.tflite")
        self.assertAllClose(runtimes.run_litert(path, IDS)[0], self.expected, atol=1e-6)
        books = wb.clustering.codebooks(self.model)
        grouped = [report.weights[key].state for key, book in books.items() if book.grouping]
        self.assertEqual(grouped, ["decoded"] * 3)

    def test_forged_parts_are_refused(self):
        entry, tensors = saving.encode(next(_reading.read(self.model)))
        forgeries = [({}, {role: tensor[..., :-1]}) for role, tensor in tensors.items()]
        forgeries += [({"bits": bits}, {}) for bits in (3, [], [9], [1], [2.0, 3])]
        forgeries += [({"axis": None}, {}), ({"dtype": "int32"}, {}), ({"shape": [40, 2**40]}, {})]
        for fields, parts in forgeries:
            with (
                self.assertRaisesRegex(ValueError, "is damaged"),
                reporting_damage("file"),
            ):
                _packed_file.decode_weight(entry | fields, tensors | parts)


if __name__ == "__main__":
    tf.test.main()
