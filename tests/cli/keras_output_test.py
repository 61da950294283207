"""No file drops a model's groups, grids or learned ranges in silence."""

import pathlib
import zipfile

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.cli.support import CommandTestCase
from tests.compression import subjects
from tests.quantization.weights_test import TwoBits
from weightbook.export import load_packed, save_checkpoint, save_packed
from weightbook.export._keras_file import save_stripped

_PLANS = {
    "grids": subjects.GRID_PLAN,
    "groups": subjects.PLAN,
    "coded": {key: {"bits": 4, "granularity": "coded"} for key in subjects.PLAN},
}

_LOAD_WITHOUT_WEIGHTBOOK = """
import sys
sys.modules["weightbook"] = None
import keras, numpy as np
np.save("y.npy", keras.saving.load_model("stripped.keras")(np.load("x.npy")))
"""


def books_of(model):
    """The groups and grids that an exporter finds, with the bytes of their arrays."""
    save_packed(model, "found.safetensors")
    books = wb.clustering.codebooks(load_packed("found.safetensors", clustered=True))
    scaled = [book for book in books.values() if book.grid or book.grouping]
    return [(book.spec, [a.tobytes() for a in book.arrays.values()]) for book in scaled]


class KerasOutputTest(CommandTestCase):
    def write_quantized(self):
        aware = wb.quantization.quantize_model(self.model, bits=4)
        aware(self.x, training=True)
        aware.save("aware.keras")
        self.run_command("export aware.keras -o stripped.keras")
        return aware

    @helpers.quick
    def test_compressing_into_a_keras_file_and_exporting_it_equals_one_step(self):
        self.run_command("compress model.keras --runtime litert -o direct.safetensors")
        self.run_command("compress model.keras --runtime litert -o small.keras")
        self.run_command("export small.keras -o later.safetensors")
        direct, later = (books_of(load_packed(f"{n}.safetensors")) for n in ("direct", "later"))
        self.assertEqual([spec.clusters for spec, _ in later], [15, 15])
        self.assertEqual(later, direct)

    @parameterized.parameters(*_PLANS)
    def test_each_kind_passes_through_each_file(self, kind):
        small = wb.compress(subjects.lookup_model(), plan=_PLANS[kind])
        wb.strip_clustering(small).save("a.keras")
        save_packed(wb.load_model("a.keras"), "b.safetensors")
        keras.saving.save_model(load_packed("b.safetensors"), "c.keras")
        self.run_command("export c.keras -o d.keras")
        self.run_command("export d.keras --format checkpoint -o e")
        wb.export.restore_checkpoint(restored := subjects.lookup_model(), "e")
        # In another model the weights have other keys.
        helpers.sequential((3,), restored, dtype="int32").save("f.keras")
        wb.load_model("f.keras").layers[0].save("g.keras")
        expected = books_of(small)
        self.assertLen(expected, 3 if kind == "groups" else 4)
        self.assertEqual(books_of(wb.load_model("g.keras")), expected)

    def test_a_model_that_is_stripped_in_place(self):
        self.model.traced = tf.function(self.model).get_concrete_function(self.x)
        small = wb.compress(self.model, bits=2, runtime="onnx", in_place=True)
        expected = [book.spec for book in wb.clustering.codebooks(small).values()]
        self.assertIs(wb.strip_clustering(small), self.model)
        self.model.save("a.keras")
        self.assertEqual([spec for spec, _ in books_of(wb.load_model("a.keras"))], expected)

    def test_a_weight_that_has_changed_since_keeps_its_new_values(self):
        stripped = wb.strip_clustering(wb.compress(self.model, bits=8, runtime="onnx"))
        stripped.layers[0].kernel.assign(helpers.normal(40, 50))
        stripped.save("a.keras")
        self.assertLen(books_of(wb.load_model("a.keras")), 1)
        self.assertSameBits(load_packed("found.safetensors"), stripped)

    def test_a_quantized_model_keeps_its_integers_and_ranges(self):
        aware = self.write_quantized()
        self.run_command("export stripped.keras -o later.safetensors")
        later = load_packed("later.safetensors", clustered=True)
        self.assertEqual(wb.quantization.bits(later), wb.quantization.bits(aware))
        self.assertAllEqual(later.range_extents, aware.range_extents)
        self.assertAllClose(later(self.x), aware(self.x), atol=1e-6)

    def test_the_file_opens_without_weightbook(self):
        aware = self.write_quantized()
        np.save("x.npy", self.x)
        helpers.python("-c", _LOAD_WITHOUT_WEIGHTBOOK, cwd=self.directory)
        self.assertAllClose(np.load("y.npy"), wb.quantization.strip_quantization(aware)(self.x))

    @helpers.quick
    def test_a_damaged_member_is_named(self):
        self.run_command("export model.keras -o a.keras")
        with zipfile.ZipFile("a.keras", "a") as archive:
            archive.writestr("weightbook.safetensors", "some other bytes")
        printed = self.run_command("export a.keras -o a.safetensors", status=1)
        self.assertIn("weightbook.safetensors in a.keras is not a packed file", printed)

    @helpers.quick
    def test_ranges_that_a_file_cannot_hold_are_refused(self):
        nested = helpers.sequential((40,), wb.quantization.quantize_model(self.model))
        marked = wb.quantization.quantize_annotate_layer(layers.Dense(4, "relu"), TwoBits())
        custom = wb.quantization.quantize_apply(helpers.sequential((40,), marked))
        for model, cause in (nested, "only a part of"), (custom, "a QuantizeConfig learns"):
            model(self.x, training=True)
            for save in save_packed, save_checkpoint, save_stripped:
                with self.assertRaisesRegex(ValueError, f"{cause}.*model.save.*strip_quantization"):
                    save(model, "refused.keras")
            self.assertEmpty(list(pathlib.Path().glob("refused*")))
            save_checkpoint(wb.quantization.strip_quantization(model), "allowed")


if __name__ == "__main__":
    tf.test.main()
