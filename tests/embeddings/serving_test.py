"""SavedModels, clustered tables, and the rest of weightbook on a model with tables."""

import json

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import weightbook as wb
from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import ClusteredEmbedding, DynamicEmbedding, cluster_table

# The second loader is the one that TensorFlow Serving follows.
_SERVE = """
import gc, json, sys, tensorflow as tf
x, results = json.loads(sys.argv[1]), []
for path in sys.argv[2:]:
    serve = tf.saved_model.load(path).signatures["serving_default"]
    gc.collect()
    specs = serve.structured_input_signature[1]
    results += serve(**{n: tf.constant(x[n], spec.dtype) for n, spec in specs.items()}).values()
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], path)
        served = graph.signature_def["serving_default"]
        feeds = {tensor.name: x[name] for name, tensor in served.inputs.items()}
        results += session.run([tensor.name for tensor in served.outputs.values()], feeds)
assert "weightbook" not in sys.modules
print(json.dumps([tf.constant(result).numpy().tolist() for result in results]))
"""
_NAMED = [{n: tf.TensorSpec(s.shape, s.dtype, n) for n, s in support.SIGNATURE[0].items()}]


def stored(directory):
    return " ".join(name for name, _ in tf.train.list_variables(f"{directory}/variables/variables"))


class ServingTest(support.TestCase):
    def test_stock_tensorflow_serves_every_export(self):
        folder, model = helpers.temp_dir(self), support.trained(shards=3, max_size=99)
        clustered = support.train(_compiled(wb.cluster_weights(model, 4)), [4])
        frozen = wb.cluster_weights(cluster_table(model), 4)
        model.export(folder / "keras", input_signature=_NAMED, verbose=False)
        serve = tf.function(lambda x: model(x), input_signature=_NAMED)
        root = tf.train.Checkpoint(
            tables=dict(model.tables), weights=[w.value for w in model.weights]
        )
        tf.saved_model.save(root, folder / "whole", serve)
        wb.export.save_saved_model(clustered, folder / "clustered", input_signature=_NAMED)
        wb.export.save_saved_model(frozen, folder / "frozen", input_signature=_NAMED)
        (folder / "keras").rename(folder / "moved")

        for name in "moved", "clustered":
            self.assertNotRegex(stored(folder / name), "slot|usage|optimizer")
            self.assertLen(list((folder / name).glob("variables/*.data-*")), 7)
        self.assertIn("slot.velocity", stored(folder / "whole"))
        self.assertLen(list((folder / "whole").glob("variables/*.data-*")), 7)

        x = {
            "age": [[0.5]] * 3,
            "user": [0, -1, 77],
            "friend": [1, 5, 0],
            "word": ["", "wörd 3", "?"],
        }
        sources = {"moved": model, "whole": model, "clustered": clustered, "frozen": frozen}
        result = helpers.python("-c", _SERVE, json.dumps(x), *(folder / name for name in sources))
        x = {name: tf.constant(values, _NAMED[0][name].dtype) for name, values in x.items()}
        expected = [source(x) for source in sources.values() for _ in "ab"]
        self.assertAllClose(json.loads(result.stdout), expected)

    def test_a_saved_model_of_a_keras_model_also_restores_as_a_checkpoint(self):
        def make(shards):
            model = helpers.sequential((), DynamicEmbedding(2, shards=shards), dtype="int64")
            model.compile(wb.embeddings.DynamicEmbeddingOptimizer("adagrad"), "mse")
            return model

        source, target, folder, x = make(2), make(3), helpers.temp_dir(self), support.EXTREMES
        source.train_on_batch(x, np.ones((len(x), 2)))
        tf.saved_model.save(source, folder)
        tf.train.Checkpoint(target).restore(str(folder)).expect_partial()
        self.assertSameTable(source.layers[0], target.layers[0], ["accumulator"])
        loaded, expected = tf.saved_model.load(folder), source(x)
        source.layers[0].remove(x)  # The loaded table is another.
        self.assertAllEqual(
            *loaded.signatures["serving_default"](tf.constant(x)).values(), expected
        )

    def test_a_clustered_copy_has_a_table_of_its_own(self):
        model = support.trained(1)
        before = model.tables["user"].items()[1]
        clustered = support.train(_compiled(wb.cluster_weights(model, 4, overrides={"*": {}})), [5])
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
            (wb.export.save_litert, model, "save_saved_model"),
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


class ClusterTableTest(support.TestCase):
    @parameterized.parameters((4, 64, 0.0096), (3, 5, 0.035), (8, 3, 0.0001))
    def test_rows_are_their_nearest_centroids(self, bits, width, error):
        """`error` is about that of the best quantizer of a normal variable."""
        keys, values = np.arange(-1500, 1500) * 2**40, helpers.normal(3000, width)
        values *= np.arange(1, width + 1)
        layer = DynamicEmbedding(width, shards=3)
        layer.assign(keys[::-1], values[::-1])
        frozen = cluster_table(layer, bits)
        rows = frozen(keys).numpy()
        codebook = wb.clustering.Codebook(
            frozen.get_weights()[2], np.zeros(values.shape, "u1"), (1,)
        )
        self.assertAllEqual(rows, helpers.snapped(values, codebook))
        self.assertLess(np.mean(((rows - values) / np.arange(1, width + 1)) ** 2), error)
        unseen = [2**63 - 1, -(2**63), 5]
        self.assertAllEqual(frozen(unseen), layer(unseen))
        self.assertEqual((frozen.size(), frozen.trainable_weights), (3000, []))
        if width == 64:
            self.assertGreater(values.nbytes / sum(w.nbytes for w in frozen.get_weights()), 6)

    def test_a_frozen_model_is_stored_in_every_format(self):
        inputs = keras.Input((2,), dtype="string")
        layer = DynamicEmbedding(4, combiner="mean", name="words")
        model = keras.Model(inputs, keras.layers.Dense(3)(layer(inputs)))
        layer.assign(["a", "b", "c"], helpers.normal(3, 4))
        frozen, x = cluster_table(model), tf.constant([["a", "c"], ["b", "new"]])
        self.assertIsInstance(frozen.get_layer("words"), ClusteredEmbedding)
        self.assertAllEqual(frozen(x), model(x))  # Three rows fit a codebook exactly.
        folder = helpers.temp_dir(self)
        wb.export.save_packed(frozen, folder / "m.safetensors")
        wb.export.save_checkpoint(frozen, folder / "ckpt")
        blank = keras.models.clone_model(frozen)
        wb.export.restore_checkpoint(blank, folder / "ckpt")
        for loaded in wb.export.load_packed(folder / "m.safetensors"), self.reloaded(frozen), blank:
            self.assertAllEqual(loaded(x), model(x))

    def test_bad_arguments(self):
        diverged = DynamicEmbedding(1)
        diverged.assign([1], [[np.nan]])
        for arguments, message in (
            ([DynamicEmbedding(1)], "is empty"),
            ([diverged], "NaN"),
            ([diverged, 9], "bits must be"),
            ([keras.layers.Embedding(2, 2)], "Use cluster_weights"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                cluster_table(*arguments)


def _compiled(model):
    model.compile(wb.embeddings.DynamicEmbeddingOptimizer("adam"), "mse", run_eagerly=True)
    return model


if __name__ == "__main__":
    absltest.main()
