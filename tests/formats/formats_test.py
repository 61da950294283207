"""Files that earlier releases wrote still open. Add a folder for a new version; never edit one."""

import pathlib
import unittest

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from packaging.version import Version

import weightbook as wb
from tests import helpers
from tests.compression import subjects
from tests.export import packed_test
from weightbook.quantization._wrapper import has_learned_ranges

HERE = pathlib.Path(__file__).parent
IDS = np.array([[1, 5, 2], [7, 0, 3]], "int32")

needs_newer_keras = unittest.skipIf(
    Version(keras.__version__) < Version("3.15"),
    "This file's layers and initializers have options that Keras knows only from 3.15.",
)


def source():
    stack = (
        layers.Embedding(8, 6, name="embed"),
        layers.Flatten(name="flatten"),
        layers.Dense(5, "tanh", name="sparse"),
        layers.Dense(3, name="wide"),
    )
    return keras.Sequential([keras.Input((3,), dtype="int32", name="ids"), *stack], name="stored")


def clustered(model):
    overrides = {
        "embed": {"cluster_per_channel": True},
        "sparse": {"preserve_sparsity": True, "cluster_gradient_aggregation": "avg"},
        "wide": {"number_of_clusters": 300},
    }
    return wb.cluster_weights(model, 4, overrides=overrides)


class ClusteredV1Test(helpers.TestCase):
    directory = HERE / "clustered_v1"

    def check(self, model):
        self.assertAllClose(model(IDS), np.load(self.directory / "outputs.npy"), atol=1e-6)
        self.assertEqual(wb.clustering.report(model), wb.clustering.report(clustered(source())))
        losses = helpers.train(model, IDS)
        self.assertLess(losses[-1], losses[0])
        self.assertEqual(np.sum(wb.clustering.codebooks(model)["sparse/kernel"].dense() == 0), 30)

    @helpers.quick
    def test_keras_file(self):
        self.check(keras.saving.load_model(self.directory / "model.keras"))

    def test_weights_file(self):
        model = clustered(source())
        model.load_weights(self.directory / "model.weights.h5")
        self.check(model)

    def test_tensorflow_checkpoint(self):
        model = clustered(source())
        tf.train.Checkpoint(model).read(str(self.directory / "checkpoint")).expect_partial()
        self.check(model)


class TrainedV1Test(helpers.TestCase):
    """Saved after three steps of Adam. `next.npz` has the weights after a fourth."""

    directory = HERE / "trained_v1"

    def check(self, model):
        model.train_on_batch(IDS, np.ones((2, 3), "float32"))
        expected = list(np.load(self.directory / "next.npz").values())
        self.assertAllClose([v.numpy() for v in model.trainable_weights], expected)

    @needs_newer_keras
    def test_keras_file(self):
        self.check(keras.saving.load_model(self.directory / "model.keras"))

    def test_tensorflow_checkpoint(self):
        model = clustered(source())
        model.compile(keras.optimizers.Adam(0.05), "mse")
        model.optimizer.build(model.trainable_variables)
        tf.train.Checkpoint(model).read(str(self.directory / "checkpoint")).expect_partial()
        self.check(model)


@helpers.quick
class ExportedV1Test(helpers.TestCase):
    directory = HERE / "exported_v1"

    def check(self, model, name):
        expected = np.load(self.directory / f"{name}.npz")
        self.assertAllClose(wb.strip_clustering(model).get_weights(), list(expected.values()), 0, 0)

    def test_packed_files(self):
        # Between them: each encoding, each type of codebook, and an asset.
        for name in "float32", "float16", "int8", "text":
            path = self.directory / f"{name}.safetensors"
            self.check(wb.export.load_packed(path), name)
            self.check(wb.export.load_packed(path, clustered=True), name)
        vocabulary = wb.export.load_packed(path).layers[0].get_vocabulary()
        self.assertEqual(vocabulary, ["[UNK]", "b", "a"])

    def test_checkpoint(self):
        for model in source(), clustered(source()):
            wb.export.restore_checkpoint(model, self.directory / "checkpoint")
            self.check(model, "float32")


class CompressedV1Test(helpers.TestCase):
    """From `subjects.grouped`: mixed groups, column factors, and what `compress` recorded."""

    directory = HERE / "compressed_v1"

    @helpers.quick
    def test_checkpoint(self):
        restored = subjects.lookup_model()
        wb.export.restore_checkpoint(restored, self.directory / "checkpoint")
        self.assertAllClose(restored(IDS), np.load(self.directory / "outputs.npy"), atol=1e-6)

    @needs_newer_keras
    @helpers.quick
    def test_keras_file_and_packed_file(self):
        clustered = [
            keras.saving.load_model(self.directory / "model.keras"),
            wb.export.load_packed(self.directory / "model.safetensors", clustered=True),
        ]
        for model in clustered:
            self.assertAllClose(model(IDS), np.load(self.directory / "outputs.npy"), atol=1e-6)
            self.assertEqual(wb.compression.plan_of(model), wb.compression.Plan(subjects.PLAN))

    @needs_newer_keras
    def test_deflated_groups_with_int8_centroids(self):
        model = wb.export.load_packed(self.directory / "deflated.safetensors")
        self.assertAllEqual(model.weights[0], np.load(self.directory / "deflated.npy"))

    def test_plan(self):
        plan = wb.compression.Plan.load(self.directory / "plan.json")
        self.assertEqual((plan, plan.outputs), (wb.compression.Plan(subjects.PLAN), "values"))


def grid_source():
    stack = (
        layers.Embedding(80, 32, name="embed"),
        layers.Flatten(name="flatten"),
        layers.Dense(7, "tanh", name="blocks"),
        layers.Dense(5, "tanh", name="narrow"),
        layers.Dense(3, name="wide"),
    )
    return keras.Sequential([keras.Input((3,), dtype="int32", name="ids"), *stack], name="grids")


GRID_PLAN = {
    "embed/embeddings": {"bits": 4, "granularity": "channel"},
    "blocks/kernel": {"bits": 4, "granularity": "block"},
    "narrow/kernel": {"bits": 2, "granularity": "channel"},
    "wide/kernel": {"bits": 8, "granularity": "channel"},
}


class GridsV2Test(helpers.TestCase):
    """Version 2 added integer grids: of each width, by channel, in blocks, with column factors."""

    directory = HERE / "grids_v2"

    def check(self, model):
        expected = list(np.load(self.directory / "weights.npz").values())
        self.assertAllClose(wb.strip_clustering(model).get_weights(), expected, 0, 0)

    @helpers.quick
    def test_plan_checkpoint_and_weights_file(self):
        plan = wb.compression.Plan.load(self.directory / "plan.json")
        self.assertEqual((plan, plan.runtime), (wb.compression.Plan(GRID_PLAN), "litert"))
        plain, on_grids = grid_source(), wb.compress(grid_source(), plan=plan)
        wb.export.restore_checkpoint(plain, self.directory / "checkpoint")
        on_grids.load_weights(self.directory / "model.weights.h5")
        self.check(plain)
        self.check(on_grids)

    def test_a_model_that_lacks_minus_8_takes_it_from_the_file(self):
        plan, expected = wb.compression.Plan(GRID_PLAN, runtime="litert"), grid_source()
        expected.set_weights(list(np.load(self.directory / "weights.npz").values()))
        ids = np.arange(78, dtype="int32").reshape(-1, 3)
        for load in (
            lambda model: model.load_weights(self.directory / "model.weights.h5"),
            lambda model: wb.export.restore_checkpoint(model, self.directory / "checkpoint"),
            lambda model: wb.export.load_packed(self.directory / "model.safetensors", model),
        ):
            model = wb.compress(grid_source(), plan=plan)
            model.predict_on_batch(ids)  # This trace is from before the range changed.
            load(model)
            self.assertAllClose(model.predict_on_batch(ids), expected(ids), atol=1e-6)
            for each in model, self.reloaded(model):
                self.check(each)
                book = wb.clustering.codebooks(each)["embed/embeddings"]
                self.assertEqual(book.centroids[book.indices].min(), -8)

    @needs_newer_keras
    def test_keras_file_and_packed_file(self):
        for model in (
            keras.saving.load_model(self.directory / "model.keras"),
            wb.export.load_packed(self.directory / "model.safetensors", clustered=True),
        ):
            self.check(model)
            self.assertEqual(wb.compression.plan_of(model), wb.compression.Plan(GRID_PLAN))


def coded_source(vocabulary=None):
    stack = (
        layers.TextVectorization(80, vocabulary=vocabulary, output_sequence_length=3, name="words"),
        *grid_source().layers,
    )
    return keras.Sequential([keras.Input((1,), dtype="string", name="text"), *stack], name="coded")


CODED_PLAN = {
    "embed/embeddings": {"bits": 2.5, "granularity": "coded"},
    "blocks/kernel": {"bits": 5, "granularity": "coded"},
    "narrow/kernel": {"bits": 2, "granularity": "tensor"},
}


class CodedV3Test(helpers.TestCase):
    """Version 3 added entropy-coded weights, with one table or several, and deflated assets."""

    directory = HERE / "coded_v3"

    def check(self, model):
        expected = list(np.load(self.directory / "weights.npz").values())
        self.assertAllClose(wb.strip_clustering(model).get_weights(), expected, 0, 0)

    @helpers.quick
    def test_plan_checkpoint_and_weights_file(self):
        plan = wb.compression.Plan.load(self.directory / "plan.json")
        self.assertEqual(plan, wb.compression.Plan(CODED_PLAN))
        plain, coded = coded_source(["x"]), wb.compress(coded_source(["x"]), plan=plan)
        wb.export.restore_checkpoint(plain, self.directory / "checkpoint")
        coded.load_weights(self.directory / "model.weights.h5")
        self.check(plain)
        self.check(coded)

    @needs_newer_keras
    def test_keras_file_and_packed_file(self):
        for model in (
            keras.saving.load_model(self.directory / "model.keras"),
            wb.export.load_packed(self.directory / "model.safetensors", clustered=True),
        ):
            self.check(model)
            self.assertEqual(wb.compression.plan_of(model), wb.compression.Plan(CODED_PLAN))
            self.assertEqual(model.layer.layers[0].get_vocabulary(False), ["b", "a"])


@helpers.quick
class FoldedV4Test(helpers.TestCase):
    """Version 4 folds the manifest and the small tensors into one."""

    def test_packed_file(self):
        found = wb.read_packed(HERE / "folded_v4" / "model.safetensors")
        expected = np.load(HERE / "folded_v4" / "weights.npz")
        self.assertAllClose(list(found.values()), list(expected.values()), 0, 0)


def one_grid():
    stack = keras.Input((12,), name="x"), layers.Dense(3, name="out")
    plan = wb.compression.Plan({"out/kernel": wb.compression.Choice(4, "channel")}, runtime="onnx")
    return wb.compress(keras.Sequential(stack, name="narrow"), plan=plan)


class GridsV6Test(helpers.TestCase):
    """Grids that lack -8: packed file 6, checkpoint 4, clustering 5, pruning and quantizing 2."""

    directory = HERE / "grids_v6"

    def check(self, model):
        book = wb.clustering.codebooks(model)["out/kernel"]
        self.assertAllEqual(book.centroids, range(-7, 8))
        self.assertAllEqual(book.dense(), np.load(self.directory / "kernel.npy"))

    @helpers.quick
    def test_checkpoint_weights_file_and_packed_file(self):
        wb.export.restore_checkpoint(model := one_grid(), self.directory / "checkpoint")
        self.check(model)
        (model := one_grid()).load_weights(self.directory / "model.weights.h5")
        self.check(model)
        for read in wb.read_packed, packed_test.documented_reader():
            found = read(self.directory / "model.safetensors")["out/kernel"]
            self.assertAllEqual(found, np.load(self.directory / "kernel.npy"))

    @needs_newer_keras
    def test_keras_files(self):
        for name in "clustered", "pruned", "quantized":
            self.check(keras.saving.load_model(self.directory / f"{name}.keras"))
        # `weightbook export` wrote this from the quantized model.
        stripped = wb.load_model(self.directory / "stripped.keras")
        self.check(stripped)
        self.assertTrue(has_learned_ranges(stripped))


@keras.saving.register_keras_serializable("formats")
class Scaled(keras.Model):
    """Its own code builds it with 16 neurons."""

    def build(self, shape):
        self.up, self.down = layers.Dense(16, "tanh", name="up"), layers.Dense(2, name="down")
        self.up.build(shape)
        self.down.build((None, 16))
        self.scale = self.add_weight((16,), "ones", name="scale")

    def call(self, x):
        return self.down(self.up(x) * self.scale)


class NarrowedV1Test(helpers.TestCase):
    directory = HERE / "narrowed_v1"

    @needs_newer_keras
    def test_keras_file_and_packed_file(self):
        for model in (
            keras.saving.load_model(self.directory / "model.keras"),
            wb.export.load_packed(self.directory / "model.safetensors"),
        ):
            self.assertIsInstance(model, Scaled)
            self.assertEqual((model.up.units, *model.scale.shape), (8, 8))
            self.assertAllClose(model(IDS / 8), np.load(self.directory / "outputs.npy"), atol=1e-6)


class ReadPackedTest(helpers.TestCase):
    @needs_newer_keras
    def test_it_gives_the_keys_and_bits_of_load_packed(self):
        paths = list(HERE.glob("*_v?/*.safetensors"))
        self.assertLen(paths, 16)
        for path in paths:
            loaded = {k: v.numpy() for k, v in helpers.by_key(wb.export.load_packed(path)).items()}
            self.assertEqual(
                [(k, v.dtype, v.shape, v.tobytes()) for k, v in wb.read_packed(path).items()],
                [(k, v.dtype, v.shape, v.tobytes()) for k, v in loaded.items()],
            )


if __name__ == "__main__":
    tf.test.main()
