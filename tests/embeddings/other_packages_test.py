"""Clustering, compression, the exporters and the evaluator, on a model that has tables."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest

import weightbook as wb
from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import (
    DynamicEmbedding,
    cluster_table,
)


class OtherPackagesTest(support.TestCase):
    def test_a_clustered_copy_has_a_table_of_its_own(self):
        model = support.trained(1)
        before = model.tables["user"].items()[1]
        clustered = support.train(
            support.compiled(wb.cluster_weights(model, 4, overrides={"*": {}})), [5]
        )
        self.assertAllEqual(model.tables["user"].items()[1], before)
        self.assertGreater(clustered.tables["user"].size(), len(before))
        self.assertSameModel(wb.strip_clustering(clustered), clustered, slots=())
        self.assertSameModel(self.reloaded(clustered), clustered)

    def test_compression_leaves_a_table_as_it_is_and_counts_it(self):
        layer, x = DynamicEmbedding(16), np.arange(2000)
        layer.assign(x, helpers.normal(2000, 16))
        model = helpers.sequential((), layer, keras.layers.Dense(8), dtype="int64")
        compressed = wb.compress(model, bits=2, calibration_data=x[:64], tuning_steps=0)
        wb.distill(model, compressed, x[-32:] + 16, verbose=0)
        self.assertSameTable(compressed.layers[0], layer)
        table_bytes = 2000 * (8 + 16 * 4)
        self.assertGreater(wb.compare(model, compressed, x[:8]).compressed_bytes, table_bytes)
        frozen = wb.compare(model, cluster_table(model), x[:8])
        self.assertBetween(frozen.original_bytes, table_bytes, table_bytes + 1000)
        self.assertBetween(frozen.compressed_bytes, 2000 * 16, 2000 * 16 + 6000)
        with self.assertRaisesRegex(ValueError, "cluster_table"):
            wb.compress(model, target_bytes=1e6)

    def test_formats_that_cannot_hold_a_table_say_so(self):
        model, folder = support.trained(1), helpers.temp_dir(self)
        for save, source, message in (
            (wb.export.save_packed, model, "cluster_table"),
            (wb.export.save_checkpoint, model, "cluster_table"),
            (wb.export.save_litert, model, "cluster_table"),
            (wb.export.save_litert, cluster_table(model), "save_saved_model"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                save(source, folder / "file")
        self.assertEmpty(list(folder.iterdir()))

    def test_the_evaluator_notices_a_changed_table(self):
        layer, x = DynamicEmbedding(1), np.arange(4)
        model = helpers.sequential((), layer, dtype="int64")
        data = tf.data.Dataset.from_tensors((x, np.zeros((4, 1))))
        evaluator = wb.distribute.CheckpointedEvaluator(
            data, [keras.metrics.MeanAbsoluteError("error")], helpers.temp_dir(self)
        )
        for value in 1, 2:
            layer.assign(x, np.full((4, 1), value))
            self.assertEqual(evaluator.evaluate(model, 0)["error"], value)


if __name__ == "__main__":
    absltest.main()
