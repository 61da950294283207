"""Stored pruned and quantized models still open. Never write these files again."""

import keras
import numpy as np
import tensorflow as tf

import weightbook as wb
from tests import helpers
from tests.export import packed_test
from tests.formats.formats_test import HERE, IDS, needs_newer_keras, source


def chained():
    schedule = wb.pruning.PolynomialDecay(0.25, 0.75, begin_step=0, end_step=4, frequency=2)
    overrides = {"wide": {"sparsity_m_by_n": (1, 2)}}
    pruned = wb.pruning.prune_low_magnitude(source(), schedule, overrides=overrides)
    clustered = wb.cluster_weights(pruned, 4, overrides={"embed": None})
    return wb.quantization.quantize_model(clustered, overrides={"embed": {"bits": 4}})


class ChainedV1Test(helpers.TestCase):
    """`chained`, after three of the four steps that its schedule takes."""

    directory = HERE / "chained_v1"

    def check(self, model, goes_on_pruning=True):
        self.assertAllClose(model(IDS), np.load(self.directory / "outputs.npy"), atol=1e-6)
        helpers.train(model, IDS, steps=1)
        zeros = wb.pruning.sparsity(model)["sparse/kernel"] * 90
        self.assertEqual(round(zeros), 68 if goes_on_pruning else 62)

    @helpers.quick
    def test_weights_file(self):
        (model := chained()).load_weights(self.directory / "model.weights.h5")
        self.check(model)

    def test_both_kinds_of_checkpoint(self):
        tf.train.Checkpoint(model := chained()).read(str(self.directory / "tf")).expect_partial()
        self.check(model)
        wb.export.restore_checkpoint(model := chained(), self.directory / "exported")
        self.check(model, goes_on_pruning=False)

    @needs_newer_keras
    def test_keras_files_and_packed_file(self):
        self.check(keras.saving.load_model(self.directory / "model.keras"))
        # Here the quantized model is the only wrapper, and keeps the zeros and clusters itself.
        self.check(keras.saving.load_model(self.directory / "only_quantized.keras"), False)
        self.check(
            wb.export.load_packed(self.directory / "model.safetensors", clustered=True), False
        )
        annotated = keras.saving.load_model(self.directory / "annotated.keras")
        self.assertLen(wb.quantization.bits(wb.quantization.quantize_apply(annotated)), 3)


class SparseV5Test(helpers.TestCase):
    """Version 5 of the packed file leaves out zeros. Version 4 of a clustered model keeps them."""

    directory = HERE / "sparse_v5"

    def expected(self, name):
        return list(np.load(self.directory / f"{name}.npz").values())

    @helpers.quick
    def test_packed_files(self):
        for name in "free", "grid", "deflated":  # Between them: each kind of weight.
            for read in wb.read_packed, packed_test.documented_reader():
                found = read(self.directory / f"{name}.safetensors")
                self.assertAllClose(list(found.values()), self.expected(name), 0, 0)

    @needs_newer_keras
    def test_keras_files(self):
        for name in "free", "grid":
            model = keras.saving.load_model(self.directory / f"{name}.keras")
            self.assertAllClose(wb.strip_clustering(model).get_weights(), self.expected(name), 0, 0)
            helpers.train(model, helpers.normal(4, 48), steps=1)
            self.assertGreaterEqual(min(wb.pruning.sparsity(model).values()), 0.75)


if __name__ == "__main__":
    tf.test.main()
