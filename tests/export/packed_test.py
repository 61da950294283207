"""The packed file."""

import os
import re
import stat
from unittest import mock

import keras
import numpy as np
import safetensors.numpy
import tensorflow as tf
from absl.testing import parameterized
from keras import layers
from packaging.version import Version

import weightbook as wb
from tests import helpers
from tests.conformance import models
from tests.formats import formats_test
from tests.helpers import normal, sequential
from weightbook import _stacking
from weightbook.clustering import codebooks
from weightbook.export import load_packed, save_packed


def documented_reader():
    page = (helpers.ROOT / "docs" / "packed-format.md").read_text()
    scope = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], scope)
    return scope["read_packed"]


def one_kernel(kernel, **kwargs):
    model = sequential(kernel.shape[:1], layers.Dense(kernel.shape[1], name="d", **kwargs))
    model.weights[0].assign(kernel)
    return model


class Base(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.path = helpers.temp_dir(self) / "model.safetensors"

    def round_trip(self, model, **options):
        save_packed(model, self.path, **options)
        return load_packed(self.path)


class FormatTest(Base):
    @parameterized.parameters(range(1, 17))
    def test_indices_take_their_true_width(self, bits):
        # More values than one block, and not a whole number of bytes.
        clustered = wb.cluster_weights(one_kernel(normal(401, 333)), 2**bits, "linear")
        stripped = wb.strip_clustering(clustered)
        self.assertSameBits(self.round_trip(clustered), stripped)
        stored = safetensors.numpy.load_file(self.path)["d/kernel:indices"]
        self.assertEqual(stored.nbytes, -(-401 * 333 * bits // 8))
        self.assertAllEqual(documented_reader()(self.path)["d/kernel"], stripped.weights[0])

    @parameterized.product(
        codebook_dtype=[None, "float16", "int8"], entropy_coding=[False, True], strip=[False, True]
    )
    def test_numpy_decodes_what_the_model_computes_with(self, strip, **options):
        source, x = models.BY_NAME["attention"].build()
        overrides = {"embed": {"number_of_clusters": 5}, "mha": {"cluster_per_channel": True}}
        model = wb.cluster_weights(source, 2, overrides=overrides)
        model = wb.strip_clustering(model) if strip else model
        before = model(x)
        loaded = self.round_trip(model, **options)
        self.assertSameBits(loaded, wb.strip_clustering(model))
        self.assertAllClose(
            list(documented_reader()(self.path).values()), loaded.get_weights(), 0, 0
        )
        self.assertEqual(np.array_equal(model(x), before), options["codebook_dtype"] is None)
        centroids = safetensors.numpy.load_file(self.path)["embed/embeddings:centroids"]
        self.assertEqual(centroids.dtype, options["codebook_dtype"] or "float32")

    @parameterized.parameters(False, True)
    def test_numpy_decodes_grids(self, entropy_coding):
        stored = helpers.ROOT / "tests" / "formats" / "grids_v2"
        model = wb.compress(formats_test.grid_source(), plan=formats_test.GRID_PLAN, runtime="onnx")
        model.load_weights(stored / "model.weights.h5")
        save_packed(model, self.path, entropy_coding=entropy_coding)
        expected = list(np.load(stored / "weights.npz").values())
        self.assertAllClose(list(documented_reader()(self.path).values()), expected, 0, 0)

    @parameterized.parameters(0.5, 2, 6)
    def test_numpy_decodes_entropy_coded_weights(self, bits):
        stack = layers.Embedding(300, 40), layers.EinsumDense("abc,dce->abde", (3, 2, 50))
        model = sequential((3,), *stack, layers.Conv2D(40, 2), dtype="int32")
        spreads = np.exp(normal(300, 1) / 2 + normal(40, seed=1) / 2)
        model.weights[0].assign(normal(300, 40, seed=2) * spreads + normal(40, seed=3))
        coded = {"bits": bits, "granularity": "coded"}
        clustered = wb.compress(model, bits=4, overrides={"*embeddings": coded, "*kernel": coded})
        self.assertSameBits(loaded := self.round_trip(clustered), wb.strip_clustering(clustered))
        found = list(documented_reader()(self.path).values())
        self.assertAllClose(found, loaded.get_weights(), 0, 0)

    def test_many_small_layers_take_less_than_their_dense_weights(self):
        source = sequential((12,), *(layers.Dense(12) for _ in range(30)))
        clustered = wb.cluster_weights(source, 16, "linear")
        self.assertSameBits(loaded := self.round_trip(clustered), wb.strip_clustering(clustered))
        self.assertLess(self.path.stat().st_size, 0.75 * 4 * source.count_params())
        found = list(documented_reader()(self.path).values())
        self.assertAllClose(found, loaded.get_weights(), 0, 0)

    def test_numpy_decodes_integers_that_no_float_holds(self):
        layer, counts = layers.Dense(3, name="d"), [2**62 + 1, -(2**53) - 1]
        layer.add_weight((2,), "zeros", "int64", trainable=False, name="counts").assign(counts)
        save_packed(wb.cluster_weights(sequential((40,), layer), 4, in_place=True), self.path)
        self.assertEqual(documented_reader()(self.path)["d/counts"].tolist(), counts)

    @parameterized.parameters(5, 16, 40, 300)
    def test_entropy_coding_comes_close_to_the_entropy(self, k):
        kernel = normal(300, 400) * (normal(300, 400, seed=1) > 0)
        clustered = wb.cluster_weights(one_kernel(kernel), k, "linear", preserve_sparsity=True)
        loaded = self.round_trip(clustered, entropy_coding=True)
        self.assertSameBits(loaded, wb.strip_clustering(clustered))
        self.assertAllEqual(documented_reader()(self.path)["d/kernel"], loaded.weights[0])
        counts = np.unique(loaded.weights[0], return_counts=True)[1]
        entropy = -np.sum(counts * np.log2(counts / kernel.size)) / 8
        stored = safetensors.numpy.load_file(self.path)["d/kernel:indices"]
        self.assertLess(stored.nbytes, entropy * (1.05 if k <= 16 else 1.35))

    @parameterized.parameters("float16", "int8")
    def test_rounding_keeps_exactly_the_zeros(self, codebook_dtype):
        kernel = np.resize(np.float32([0, 1e-9, -1e-9, 1, 0]), (20, 20))
        clustered = wb.cluster_weights(one_kernel(kernel), 4, preserve_sparsity=True)
        loaded = self.round_trip(clustered, codebook_dtype=codebook_dtype)
        self.assertAllEqual(np.sign(loaded.weights[0]), np.sign(kernel))

    def test_a_failed_save_does_not_round_the_model(self):
        source = models.mlp()
        source.weights[2].assign(source.weights[2] * 1e6)
        clustered = wb.cluster_weights(source, 4)
        before = wb.strip_clustering(clustered)
        with self.assertRaisesRegex(ValueError, "out/kernel has a centroid that float16 cannot"):
            save_packed(clustered, self.path, codebook_dtype="float16")
        with self.assertRaisesRegex(OSError, "is a folder"):
            save_packed(clustered, self.path.parent, codebook_dtype="int8")
        self.assertSameBits(wb.strip_clustering(clustered), before)

    @parameterized.parameters("float16", "bfloat16", "float64", "mixed_float16")
    def test_weights_that_are_not_float32(self, dtype):
        clustered = wb.cluster_weights(one_kernel(normal(400, 400), dtype=dtype), 4, "linear")
        stripped = wb.strip_clustering(clustered)
        for model in clustered, stripped:
            loaded = self.round_trip(model)
            self.assertSameBits(loaded, stripped)
            kernel = wb.read_packed(self.path)["d/kernel"]
            self.assertEqual(kernel.dtype.name, stripped.weights[0].dtype)
            self.assertEqual(kernel.tobytes(), stripped.get_weights()[0].tobytes())
            self.assertEqual(loaded.layers[0].dtype_policy.name, dtype)
            self.assertLess(self.path.stat().st_size, 50_000)

    def test_the_benchmark_mlp_is_almost_eight_times_smaller(self):
        source = sequential((784,), layers.Dense(2048), layers.Dense(2048), layers.Dense(10))
        save_packed(wb.cluster_weights(source, 16, "linear"), self.path)
        self.assertGreaterEqual(4 * source.count_params() / self.path.stat().st_size, 7.8)

    @helpers.quick
    def test_the_same_model_gives_the_same_file(self):
        source, _ = models.BY_NAME["nested"].build()
        files = []
        for _ in range(2):
            save_packed(wb.cluster_weights(source, 4), self.path)
            files.append(self.path.read_bytes())
        self.assertEqual(*files)


class LoadTest(Base):
    def test_filling_a_clustered_model_of_other_settings(self):
        kernel = normal(30, 8) * (normal(30, 8, seed=1) > 0)
        kernel[:, 0], kernel[:, 1] = 0, 2
        saved = wb.cluster_weights(one_kernel(kernel), 4, preserve_sparsity=True)
        expected = codebooks(saved)["d/kernel"].dense()
        for model in saved, wb.strip_clustering(saved):
            save_packed(model, self.path)
            for options in {}, {"cluster_per_channel": True}:
                target = wb.cluster_weights(
                    one_kernel(normal(30, 8)), 4, preserve_sparsity=True, **options
                )
                self.assertIs(load_packed(self.path, target), target)
                self.assertAllEqual(codebooks(target)["d/kernel"].dense(), expected)
                helpers.train(target, normal(8, 30))
                self.assertAllEqual(codebooks(target)["d/kernel"].dense() == 0, kernel == 0)
            wider = load_packed(self.path, wb.cluster_weights(one_kernel(kernel), 300))
            self.assertAllEqual(codebooks(wider)["d/kernel"].dense(), expected)
            with self.assertRaisesRegex(ValueError, "more values than the model's 3 clusters"):
                load_packed(self.path, wb.cluster_weights(one_kernel(kernel), 3))

    @helpers.quick
    def test_training_settings_come_back(self):
        kernel = normal(30, 8) * (normal(30, 8, seed=1) > 0)
        saved = wb.cluster_weights(one_kernel(kernel), 5, preserve_sparsity=True)
        save_packed(saved, self.path)
        loaded = load_packed(self.path, clustered=True)
        self.assertEqual(wb.clustering.report(loaded), wb.clustering.report(saved))
        helpers.train(loaded, normal(8, 30))
        self.assertAllEqual(codebooks(self.reloaded(loaded))["d/kernel"].dense() == 0, kernel == 0)

    def test_loading_to_train_on_assigns_each_weight_once(self):
        save_packed(wb.cluster_weights(models.mlp(), 4), self.path)
        assign = _stacking.assign_weight
        with mock.patch.object(_stacking, "assign_weight", wraps=assign) as spy:
            loaded = load_packed(self.path, clustered=True)
        self.assertLen(wb.strip_clustering(loaded).weights, spy.call_count)

    def test_the_numbers_in_default_layer_names_may_differ(self):
        first, second = (sequential((6,), layers.Dense(9), layers.Dense(9)) for _ in range(2))
        clustered = wb.cluster_weights(first, 4)
        save_packed(clustered, self.path)
        self.assertSameBits(load_packed(self.path, second), wb.strip_clustering(clustered))

    def test_wrappers_inside_a_model_and_a_layer_by_itself(self):
        model = sequential((6,), wb.cluster_weights(layers.Dense(9), 4), layers.Dense(9))
        self.assertSameBits(self.round_trip(model), wb.strip_clustering(model))
        self.assertSameBits(self.round_trip(model.layers[0]), wb.strip_clustering(model.layers[0]))

    def test_a_layer_shared_between_nested_models_stays_shared(self):
        shared = layers.Dense(6)
        source = sequential((6,), sequential((6,), shared), sequential((6,), shared))
        loaded = self.round_trip(wb.cluster_weights(source, 4))
        self.assertIs(loaded.layers[0].layers[0], loaded.layers[1].layers[0])

    def test_lora_adapters_stay_apart(self):
        source, x = models.BY_NAME["mlp"].build()
        source.get_layer("hidden").enable_lora(2, b_initializer="ones")
        clustered = wb.cluster_weights(source, 4)
        self.assertAllEqual(self.round_trip(clustered)(x), clustered(x))

    @parameterized.parameters("int", "tf_idf")
    def test_adapted_preprocessing_layers_are_saved(self, mode):
        if mode == "tf_idf" and Version(keras.__version__) < Version("3.13"):
            self.skipTest("Before 3.13, Keras cannot load this layer from its own files either.")
        length = {"output_sequence_length": 3} if mode == "int" else {}
        text = layers.TextVectorization(output_mode=mode, **length)
        text.adapt(["a b c", "c d", "c é"])
        x, normalization = tf.constant([["a d"], ["c c é"]]), layers.Normalization()
        normalization.adapt(text(x).numpy().astype("float32") + np.c_[0:2])
        source = sequential((1,), text, normalization, layers.Dense(20), dtype="string")
        clustered = wb.cluster_weights(source, 4)
        self.assertAllEqual(self.round_trip(clustered)(x), clustered(x))
        wb.export.save_saved_model(clustered, self.path.parent / "saved")
        loaded = tf.saved_model.load(str(self.path.parent / "saved"))
        self.assertAllClose(loaded.serve(x), clustered(x))

    def test_custom_objects(self):
        class Unregistered(layers.Dense):
            pass

        clustered = wb.cluster_weights(sequential((6,), Unregistered(9)), 4)
        save_packed(clustered, self.path)
        with self.assertRaisesRegex(ValueError, "Unregistered is unknown.*custom_objects"):
            load_packed(self.path)
        loaded = load_packed(self.path, custom_objects={"Unregistered": Unregistered})
        self.assertSameBits(loaded, wb.strip_clustering(clustered))

    def test_an_architecture_with_a_lambda_is_left_out(self):
        def build():
            return sequential((6,), layers.Dense(9), layers.Lambda(lambda x: x * 2))

        clustered = wb.cluster_weights(build(), 4)
        with self.assertWarnsRegex(UserWarning, "Python lambda.*only its weights"):
            save_packed(clustered, self.path)
        with self.assertRaisesRegex(ValueError, "has no architecture"):
            load_packed(self.path)
        self.assertSameBits(load_packed(self.path, build()), wb.strip_clustering(clustered))

    def test_an_unclustered_model_warns(self):
        source = models.mlp()
        with self.assertWarnsRegex(UserWarning, "mlp has no clustered weight"):
            self.assertSameBits(self.round_trip(source), source)

    @helpers.quick
    def test_bad_arguments(self):
        model = wb.cluster_weights(models.mlp(), 4)
        for arguments, options, message in [
            ((self.path, model), {}, "model must be a Keras model"),
            ((model, None), {}, "path must be a path"),
            ((models.Subclassed(), self.path), {}, "is not built"),
            ((model, self.path), {"codebook_dtype": "int4"}, "codebook_dtype must be one of"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                save_packed(*arguments, **options)


class PathTest(Base):
    def test_exporters_take_gfile_addresses(self):
        clustered, x = wb.cluster_weights(models.mlp(), 4), normal(2, 6)
        for _ in range(2):
            save_packed(clustered, "ram://a/model.safetensors")
            wb.export.save_checkpoint(clustered, "ram://a/checkpoint")
            wb.export.save_saved_model(clustered, "ram://a/saved")
        restored, served = models.mlp(), tf.saved_model.load("ram://a/saved")
        wb.export.restore_checkpoint(restored, "ram://a/checkpoint")
        for model in load_packed("ram://a/model.safetensors"), restored, served.serve:
            self.assertAllClose(model(x), clustered(x))

    @helpers.quick
    def test_links_permissions_and_missing_folders(self):
        clustered, target = wb.cluster_weights(models.mlp(), 4), self.path.parent / "a" / "b"
        self.addCleanup(os.umask, os.umask(0o022))
        save_packed(clustered, target)
        self.assertEqual(stat.S_IMODE(target.stat().st_mode), 0o644)
        target.write_bytes(b"old")
        target.chmod(0o600)
        self.path.symlink_to(target)
        save_packed(clustered, self.path)
        self.assertTrue(self.path.is_symlink())
        self.assertEqual(stat.S_IMODE(target.stat().st_mode), 0o600)
        self.assertIsInstance(load_packed(target), keras.Sequential)
        self.assertEqual(os.listdir(target.parent), ["b"])


if __name__ == "__main__":
    tf.test.main()
