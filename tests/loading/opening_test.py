"""Files that are written here by hand, so that these tests need no tf-keras."""

import json
import os
import pathlib
import pickle
import zipfile

import h5py
import keras
import numpy as np
import onnx
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.cli import support


def layer(class_name, node, **config):
    return {"class_name": class_name, "name": "y", "config": config, "inbound_nodes": [node]}


def write_keras_2(path, item, cls="Model", **arrays):
    """An .h5 file of a model with one layer, y, that takes x."""
    shape = {"name": "x", "batch_input_shape": [None, 4, 4, 3]}
    inputs = {"class_name": "InputLayer", "name": "x", "config": shape, "inbound_nodes": []}
    item["config"]["name"] = "y"
    ends = {"input_layers": [["x", 0, 0]], "output_layers": [["y", 0, 0]]}
    config = {"class_name": cls, "config": {"name": "m", "layers": [inputs, item], **ends}}
    with h5py.File(path, "w") as file:
        file.attrs.update(model_config=json.dumps(config), keras_version=np.bytes_("2.2.4-tf"))
        group = file.create_group("model_weights/y")
        group.attrs["weight_names"] = list(arrays)
        group.update(arrays)


_X = [["x", 0, 0, {}]]


@helpers.quick
class OpeningTest(support.CommandTestCase):
    @parameterized.parameters("old.h5", "old.keras")
    def test_a_depthwise_layer_with_groups_and_the_old_hard_sigmoid(self, path):
        kernel, x = helpers.normal(2, 2, 3, 1), helpers.normal(2, 4, 4, 3)
        options = {"kernel_size": [2, 2], "groups": 1, "use_bias": False}
        item = layer("DepthwiseConv2D", _X, activation="hard_sigmoid", **options)
        write_keras_2(path, item, kernel=kernel)
        self.run_command(f"export {path} -o small.safetensors")
        products = tf.nn.depthwise_conv2d(x, kernel, [1] * 4, "VALID")
        expected = np.clip(0.2 * products + 0.5, 0, 1)
        self.assertAllClose(wb.load_model("small.safetensors")(x), expected, atol=1e-5)

    @parameterized.parameters(
        "io.write_file",
        "numpy_function",
        "raw_ops.WriteFile",
        "compat.v1.py_func",
        "math.__builtins__",
        "nn.dropout",
    )
    def test_a_file_chooses_only_among_pure_functions(self, name):
        write_keras_2("op.h5", layer("TFOpLambda", _X[0], function=name))
        with self.assertRaisesRegex(ValueError, f"layer y, tf.{name} is not among the functions"):
            wb.load_model("op.h5")

    def test_nor_can_a_file_of_ours_name_another_function(self):
        write_keras_2("op.h5", layer("TFOpLambda", _X[0], function="math.abs"))
        config = keras.saving.serialize_keras_object(wb.load_model("op.h5").get_layer("y"))
        changed = json.loads(json.dumps(config).replace("math.abs", "io.read_file"))
        with self.assertRaisesRegex(TypeError, "io.read_file is not among the functions"):
            keras.saving.deserialize_keras_object(changed)

    @parameterized.parameters(
        (layer("TFSMLayer", _X, filepath="."), "TFSMLayer is unknown"),
        (layer("Lambda", _X, function=["4wEA", None, None]), "a Lambda holds Python code"),
        (layer("Activation", _X, activation="hard_swish"), "hard_swish is unknown"),
        (layer("StringLookup", _X, vocabulary="model.keras"), "the vocabulary is a file's name"),
        (layer("BatchNormalization", _X, axis=[1, 2]), "y fails in Keras 3 .* one axis only"),
        (layer("Dense", _X, units=2), r"shapes \[\(3, 2\), \(2,\)\], and the file has \[\]"),
        (layer("StringLookup", _X), "y has no vocabulary"),
        (layer("RMSNormalization", _X), "RMSNormalization is unknown"),
        (layer("Softmax", _X) | {"module": "mine"}, "Softmax is unknown"),
        (layer("TensorFlowOpLayer", _X), "nothing like TensorFlowOpLayer"),
    )
    def test_layers_that_are_refused(self, item, message):
        write_keras_2("old.h5", item)
        self.assertRegex(self.run_command("inspect old.h5", 1), rf"\A.*{message}.*\n\Z")

    def test_a_subclass_that_was_given_inputs_and_outputs(self):
        class Trainer(keras.Model):
            pass

        write_keras_2("old.h5", layer("Flatten", _X), cls="Trainer")
        with self.assertRaisesRegex(ValueError, "Trainer is unknown"):
            wb.load_model("old.h5")
        model = wb.load_model("old.h5", {"Trainer": Trainer})
        self.assertEqual((type(model), model.output_shape), (Trainer, (None, 48)))

    def test_weights_are_not_read_from_another_file(self):
        with h5py.File("other.h5", "w") as file:
            file["kernel"] = helpers.normal(3, 2)
        link = h5py.ExternalLink("other.h5", "kernel")
        write_keras_2("old.h5", layer("Dense", _X, units=2, use_bias=False), kernel=link)
        with self.assertRaisesRegex(ValueError, "its weight kernel is not in the file"):
            wb.load_model("old.h5")

    def test_what_is_no_keras_model_is_refused_as_what_it_is(self):
        self.model.export("exported", verbose=False)
        converter = tf.lite.TFLiteConverter.from_saved_model("exported")
        pathlib.Path("m.tflite").write_bytes(converter.convert())
        onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [])), "m.onnx")
        pathlib.Path("m.pkl").write_bytes(pickle.dumps([1]))
        with zipfile.ZipFile("m.pt", "w") as archive:
            archive.writestr("data.pkl", "")
        self.model.save_weights("m.weights.h5")
        os.link("m.weights.h5", "weights.h5")
        os.link("m.tflite", "renamed.h5")
        for path, message in {
            "exported": "a SavedModel without Keras's layers.*model.save",
            "exported/saved_model.pb": "a part of a SavedModel. Give its folder",
            "exported/variables/variables": "holds only weights",
            "m.tflite": "a LiteRT model, and weightbook needs a Keras model",
            "renamed.h5": "a LiteRT model",
            "m.onnx": "an ONNX model, and weightbook needs a Keras model",
            "m.pkl": "a pickle",
            "m.pt": "a zip file",
            "m.weights.h5": "holds only weights",
            "weights.h5": "holds only weights",
        }.items():
            error = self.run_command(f"compress {path} -o a.safetensors", 1)
            self.assertRegex(error, rf"\A.*{path}.*{message}.*\n\Z")

    def test_a_keras_3_file_at_an_address(self):
        tf.io.gfile.copy("model.keras", "ram://opening_test/model.keras", overwrite=True)
        self.assertSameBits(wb.load_model("ram://opening_test/model.keras"), self.model)


if __name__ == "__main__":
    tf.test.main()
