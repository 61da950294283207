"""Models that tf-keras saved give the outputs that they gave there, or are refused."""

import json
import os
import pathlib
import shutil
import tempfile
import zipfile

import h5py
import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.cli import support
from weightbook._compat import tf_saved_models

_ALL = "h5", "keras", "saved"
_FORMATS = {
    "attention": _ALL,
    "built_by_its_first_call": _ALL,
    "convolutions": _ALL,
    "lookups": ("keras", "saved"),
    "masks": ("h5",),
    "mixed_precision": _ALL,
    "mobile_net_v3": ("h5",),
    "nested": _ALL,
    "operations": _ALL,
    "recurrent": _ALL,
    "shared_with_a_nested_model": ("keras",),
    "stripped": _ALL,
    "time_major": ("h5",),
}
_OWN_CODE = """
import keras

class Scaled(keras.Layer):
    def build(self, shape):
        self.shift = self.add_weight(shape[-1:], trainable=False)
        self.scale = self.add_weight(shape[-1:])
        self.inner = keras.Sequential([keras.layers.Dense(4), keras.layers.Dense(4)])
        self.heads = [keras.layers.Dense(4), keras.layers.Dense(4)]

    def call(self, x):
        x = self.inner(x * self.scale + self.shift)
        return self.heads[0](x) - self.heads[1](x)

def doubled(x):
    return 2 * x

def lambda_(x):
    return x + 1
"""


class Keras2Test(support.CommandTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.saved = pathlib.Path(tempfile.mkdtemp())
        cls.addClassCleanup(shutil.rmtree, cls.saved)
        helpers.python(helpers.ROOT / "tests/loading/keras_2_models.py", cls.saved)

    def assertAsInKeras2(self, model, name):
        arrays = np.load(self.saved / f"{name}.npz")
        x = [tf.constant(arrays[key]) for key in arrays if key.startswith("x")]
        x = keras.tree.pack_sequence_as(model.input, x) if len(x) > 1 else x[0]
        expected = [arrays[key] for key in arrays if key.startswith("y")]
        tolerance = 1e-2 if name == "mixed_precision" else 1e-4
        outputs = keras.tree.flatten(model(x, training=False))
        self.assertAllClose(outputs, expected, rtol=tolerance, atol=tolerance / 10)
        return x

    @parameterized.parameters((n, kind) for n, kinds in _FORMATS.items() for kind in kinds)
    def test_the_outputs_are_the_same(self, name, kind):
        self.assertAsInKeras2(wb.load_model(self.saved / f"{name}.{kind}"), name)

    @parameterized.parameters(sorted(set(_FORMATS) - {"mobile_net_v3"}))
    def test_it_survives_our_files(self, name):
        model = wb.load_model(self.saved / f"{name}.{_FORMATS[name][-1]}")
        x = self.assertAsInKeras2(self.reloaded(model), name)
        small = wb.cluster_weights(model, 4)
        self.assertNotEmpty(wb.clustering.codebooks(small))
        wb.export.save_packed(small, "small.safetensors")
        outputs = wb.load_model("small.safetensors").predict_on_batch(x)
        self.assertAllClose(outputs, small(x, training=False), rtol=1e-2, atol=1e-4)

    @parameterized.parameters(*_ALL)
    def test_frozen_and_shared_layers_stay_so(self, kind):
        model = wb.load_model(self.saved / f"nested.{kind}")
        self.assertEqual([x.trainable for x in model.get_layer("tower").layers[1:3]], [False, True])
        self.assertEmpty(model.get_layer("base").trainable_weights)
        self.assertEqual(len(model.weights), 30)

    def test_a_model_without_masks_or_ops_has_only_stock_layers(self):
        model = wb.load_model(self.saved / "convolutions.h5")
        self.assertEqual({type(x).__module__.partition(".")[0] for x in model.layers}, {"keras"})

    def test_the_commands_take_a_saved_model(self):
        shutil.copytree(self.saved / "stripped.saved", "saved")
        rows = json.loads(self.run_command("inspect saved --json"))["weights"]
        self.assertEqual((rows[0]["key"], rows[0]["clusters"]), ("hidden/kernel", 4))
        self.run_command("compress saved -o small.keras")
        self.assertAsInKeras2(keras.saving.load_model("small.keras"), "stripped")

    @parameterized.parameters(*_ALL)
    def test_own_code_is_asked_for_and_then_used(self, kind):
        os.symlink(self.saved / f"custom.{kind}", f"m.{kind}")
        error = self.run_command(f"export m.{kind} -o a.keras", 1)
        self.assertIn("in the layer scaled, Scaled is unknown. Pass --import", error)
        exec(_OWN_CODE, own := {"__name__": "own"})
        with self.assertRaisesRegex(ValueError, "layer lambda, a Lambda .* a function lambda_,"):
            wb.load_model(f"m.{kind}", own | {"lambda_": None})
        model = wb.load_model(f"m.{kind}", own)
        self.assertAsInKeras2(model, "custom")
        wb.export.save_packed(wb.cluster_weights(model, 32), "a.safetensors")
        self.assertAsInKeras2(wb.load_model("a.safetensors", own), "custom")

    @parameterized.parameters(
        ("subclassed.keras", "Mine is a subclassed model.*set_weights"),
        ("subclassed.saved", "Mine is a subclassed model.*set_weights"),
        ("pruned.h5", "layer prune_low_magnitude_hidden, .*strip_pruning"),
        ("pruned.keras", "layer prune_low_magnitude_hidden, .*strip_pruning"),
        ("clustered.saved", "layer cluster_hidden, .*strip_clustering"),
        ("quantized.h5", "layer quantize_layer, .*the float model"),
        ("shared_with_a_nested_model.h5", "the input of shared is lost.* as a .keras file"),
    )
    def test_a_refusal_names_the_layer_and_a_remedy(self, file, message):
        error = self.run_command(f"compress {self.saved / file} -o a.safetensors", 1)
        self.assertRegex(error, rf"\A.*{message}.*\n\Z")

    def test_a_saved_model_of_tensorflow_2_4_has_its_metadata_in_its_objects(self):
        from tensorflow.core.protobuf import saved_model_pb2

        from weightbook._loading.keras_2 import saved_model

        old = pathlib.Path(shutil.copytree(self.saved / "convolutions.saved", "old"))
        graph = tf_saved_models.meta_graph((old / "saved_model.pb").read_bytes())
        for _, record in saved_model._fields((old / "keras_metadata.pb").read_bytes()):
            fields = dict(saved_model._fields(record))
            graph.object_graph_def.nodes[fields.get(2, 0)].user_object.metadata = fields[5]
        (old / "keras_metadata.pb").unlink()
        content = saved_model_pb2.SavedModel(meta_graphs=[graph]).SerializeToString()
        (old / "saved_model.pb").write_bytes(content)
        self.assertAsInKeras2(wb.load_model(old), "convolutions")

    def test_an_archive_with_the_paths_of_keras_2_13_on_windows(self):
        with zipfile.ZipFile(self.saved / "stripped.keras") as archive:
            archive.extractall()
        with h5py.File("model.weights.h5", "r+") as file:
            file.move("layers/dense", r"_layer_checkpoint_dependencies\dense")
            file.move("layers/dense_1", r"_layer_checkpoint_dependencies\dense_2")
        with zipfile.ZipFile("old.keras", "w") as archive:
            for name in "config.json", "metadata.json", "model.weights.h5":
                archive.write(name)
        self.assertAsInKeras2(wb.load_model("old.keras"), "stripped")


if __name__ == "__main__":
    tf.test.main()
