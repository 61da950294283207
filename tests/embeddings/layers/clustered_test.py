"""`cluster_table` and `ClusteredEmbedding`."""

import keras
import numpy as np
import onnxruntime
import tensorflow as tf
from absl.testing import absltest, parameterized
from ai_edge_litert import interpreter

import weightbook as wb
from tests import helpers
from tests.embeddings import support
from weightbook import _codebooks
from weightbook._base import packing
from weightbook.embeddings import (
    ClusteredEmbedding,
    DynamicEmbedding,
    cluster_table,
)


def _run_litert(path, x):
    outputs = interpreter.Interpreter(str(path)).get_signature_runner()(ids=x)
    return [outputs[name] for name in sorted(outputs)]


_RUNNERS = {
    "litert": _run_litert,
    "onnx": lambda path, x: onnxruntime.InferenceSession(path).run(None, {"ids": x}),
}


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

    @parameterized.parameters((1, 9), (3, 5), (4, 8), (7, 3))
    @helpers.quick
    def test_the_packed_lookup_equals_decode(self, bits, width):
        rng, count = np.random.default_rng(0), 50
        spec = _codebooks.Spec((count, width), "float32", clusters=2**bits, axis=(1,))
        arrays = {
            "centroids": helpers.normal(*spec.table_shape),
            "indices": rng.integers(spec.clusters, size=spec.shape, dtype="uint8"),
        }
        keys, packed = np.arange(count) * 3 - 70, packing.pack_rows(arrays["indices"], 2**bits)
        layer = ClusteredEmbedding(width, count=count, bits=bits)
        layer.set_weights([keys, packed, arrays["centroids"]])
        rows = rng.permutation(count)
        expected = _codebooks.decode(spec, arrays, _codebooks.NUMPY)[rows]
        self.assertAllEqual(layer(keys[rows]), expected)

    @helpers.quick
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

    def test_a_table_without_keys_gives_initial_rows(self):
        model, x = support.ranker("ab"), support.ids_for("ab")
        with self.assertWarnsRegex(UserWarning, "is empty"):
            cluster_table(model)
        model.get_layer("a").assign([0, 1], helpers.normal(2, 4))
        frozen = cluster_table(model)
        wb.export.save_packed(frozen, path := helpers.temp_dir(self) / "m.safetensors")
        for each in frozen, self.reloaded(frozen), wb.export.load_packed(path):
            self.assertEqual(each.get_layer("b").size(), 0)
            self.assertAllEqual(each(x), model(x))

    @helpers.quick
    def test_rows_of_unlike_sizes_get_a_scale_each(self):
        keys, sizes = np.arange(2000), np.exp(1.5 * helpers.normal(2000, 1, seed=1))
        (layer := DynamicEmbedding(32)).assign(keys, values := sizes * helpers.normal(2000, 32))
        frozen = cluster_table(layer)
        self.assertEqual(frozen.weights[1].shape, (2000, 17))
        self.assertLess(np.mean(((frozen(keys) - values) / sizes) ** 2), 0.0096)

    @parameterized.parameters("weights", "checkpoint")
    def test_tables_are_restored_by_name(self, kind):
        def make(names, seed):
            model = support.ranker(names)
            for name in names:
                count = 3 + (name == "a")
                rows = helpers.normal(count, 4, seed=seed + ord(name))
                model.get_layer(name).assign(np.arange(count), rows)
            return cluster_table(model)

        def load(model):
            if kind == "weights":
                return model.load_weights(path)
            return tf.train.Checkpoint(model).read(path).assert_consumed()

        source, path = make("abc", 0), str(helpers.temp_dir(self) / "m.weights.h5")
        source.save_weights(path) if kind == "weights" else tf.train.Checkpoint(source).write(path)
        load(target := make("bca", 9))
        for name in "abc":
            self.assertAllEqual(*(x.get_layer(name)(np.arange(9)) for x in (source, target)))
        self.assertRaisesRegex(ValueError, "the model has 'd'", load, make("abd", 0))

    def test_a_quantized_model_keeps_its_ranges(self):
        x, plain = np.arange(64), support.ranker("a")
        model = support.compiled(wb.quantization.quantize_model(plain))
        model.fit(x, x % 2, verbose=0)
        frozen = cluster_table(model, bits=8)
        self.assertAllClose(frozen(x), model(x))
        wb.export.save_litert(frozen, helpers.temp_dir(self) / "m.tflite", encoding="int8")

    @parameterized.parameters("xla", "litert", "onnx")
    def test_it_runs_without_hash_tables(self, runtime):
        ids, rng = keras.Input((3,), dtype="int64", name="ids"), np.random.default_rng(0)
        normal = keras.initializers.RandomNormal(seed=3)
        tables = DynamicEmbedding(5, padding_id=1), DynamicEmbedding(5, initializer=normal)
        known = np.concatenate([rng.integers(-(2**63), 2**63 - 1, 300), support.EXTREMES[:4]])
        for table in tables:
            table.assign(known, helpers.normal(len(known), 5))
        tables[0].assign(known, helpers.normal(len(known), 5) * np.geomspace(1e-9, 1, 304)[:, None])
        rows = [table(ids) for table in tables]
        outputs = [*rows, *tables[1].top_k(keras.ops.sum(rows[0], 1), 4)]
        frozen = cluster_table(keras.Model(ids, outputs), bits=3)
        unknown = np.concatenate([known[:40] + 1, support.EXTREMES[4:]])
        x = np.concatenate([known[-40:], unknown]).reshape(-1, 3)
        if runtime == "xla":
            found = tf.function(frozen, jit_compile=True)(x)
        else:
            path = helpers.temp_dir(self) / f"m.{runtime}"
            getattr(wb.export, f"save_{runtime}")(frozen, path)
            found = _RUNNERS[runtime](path, x)
        for ours, expected in zip(found, frozen(x), strict=True):
            if expected.dtype.is_integer:
                self.assertAllEqual(ours, expected)
            else:
                self.assertAllClose(ours, expected)

    def test_bad_arguments(self):
        diverged = DynamicEmbedding(1)
        diverged.assign([1], [[np.nan]])
        for arguments, message in (
            ([diverged], "NaN"),
            ([diverged, 9], "bits must be"),
            ([keras.layers.Embedding(2, 2)], "Use cluster_weights"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                cluster_table(*arguments)


if __name__ == "__main__":
    absltest.main()
