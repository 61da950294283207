"""`weightbook compare` gives the true accuracy, or says why it cannot."""

import json
import pathlib
import shutil
from unittest import mock

import h5py
import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers
from PIL import Image

import weightbook as wb
from tests import helpers
from tests.cli.support import CommandTestCase
from weightbook.export._opening import InKeras

# The models pick the largest of three numbers, so their accuracy is 1.
Y = np.array([2, 0, 1, 1, 0, 2, 2, 1])
X, NAMES = np.eye(3, dtype="float32")[Y], np.array(["red", "green", "blue"])


class LabelsTestCase(CommandTestCase):
    def setUp(self):
        super().setUp()
        # Timing starts two processes.
        cost = mock.Mock(latency=None, memory=None)
        self.enter_context(mock.patch.object(InKeras, "costs", return_value=[cost]))

    def save(self, model):
        model.save("model.keras")
        shutil.copy("model.keras", "copy.keras")

    def compare(self, flags, status=0):
        return self.run_command(f"compare model.keras copy.keras {flags}", status)

    def assertAllRight(self, flags):
        self.assertRegex(self.compare(flags), r"accuracy +1 -> 1 ")


class TablesTest(LabelsTestCase):
    def setUp(self):
        super().setUp()
        self.save(helpers.sequential((3,), layers.Softmax()))
        np.save("x.npy", X)
        pathlib.Path("names.txt").write_text("\n".join(NAMES))

    @helpers.quick
    def test_other_columns_are_not_labels(self):
        for frame, has_index in [
            (pd.DataFrame({"id": range(8), "label": Y}), False),
            (pd.DataFrame({"ImageId": range(100, 108), "digit": Y}), True),
            (pd.DataFrame({"n": range(1, 9), "digit": Y}), False),
            (pd.DataFrame({"note": "a", "class_id": Y, "size": 1.5}), False),
            (pd.DataFrame(X, columns=["x", "y", "name"]), True),
            (pd.Series(Y), True),
        ]:
            frame.to_csv("y.csv", index=has_index)
            self.assertAllRight("--data x.npy --labels y.csv")

    def test_ids_join_labels_to_inputs(self):
        table = pd.DataFrame(X).assign(id=range(8))
        table.to_csv("x.csv", index=False)
        labels = pd.DataFrame({"id": range(8), "label": Y})[::-1]
        labels.to_csv("y.csv", index=False)
        self.assertAllRight("--data x.csv --labels y.csv")
        self.assertIn("in another order", self.compare("--data x.npy --labels y.csv", 1))
        labels[1:].to_csv("y.csv", index=False)
        self.assertIn("such as '7'", self.compare("--data x.csv --labels y.csv", 1))

    def test_names_need_their_order(self):
        pd.DataFrame({"colour": NAMES[Y]}).to_csv("y.csv", index=False)
        np.save("y.npy", NAMES[Y])
        for name in "y.csv", "y.npy":
            self.assertIn("Pass --classes", self.compare(f"--data x.npy --labels {name}", 1))
            self.assertAllRight(f"--data x.npy --labels {name} --classes names.txt")

    @helpers.quick
    def test_what_are_no_classes_is_refused(self):
        for labels, message in [
            (Y + 1, "A label is 3, .* subtract 1"),
            (Y - 1, "A label is -1"),
            (Y / 2, "A label is 0.5"),
            (np.stack([np.arange(8), Y], 1), "without ids"),
            (np.stack([np.arange(8), Y, Y], 1), "go from 0 to 7"),
        ]:
            np.save("y.npy", labels)
            self.assertRegex(self.compare("--data x.npy --labels y.npy", 1), message)


class FoldersTest(LabelsTestCase):
    def write(self, names, classes=3):
        """Each class has a colour. The model takes as many classes as there are channels."""
        picker = layers.Dense(classes, "softmax", kernel_initializer="identity")
        self.save(
            helpers.sequential((1, 1, 3), layers.Rescaling(1 / 255), layers.Flatten(), picker)
        )
        shutil.rmtree("images", ignore_errors=True)
        for i, label in enumerate(Y):
            (folder := pathlib.Path("images", names[label])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(255 * X[i, None, None])).save(folder / f"{i}.png")

    @helpers.quick
    def test_subfolders_are_classes_in_the_order_of_their_names(self):
        self.write(["Zebra", "ant", "bee"])
        self.assertAllRight("--data images")
        self.assertAllRight("--data images --labels images")
        self.write(NAMES)
        pathlib.Path("names.txt").write_text("\n".join(NAMES))
        self.assertAllRight("--data images --classes names.txt")

    def test_subfolders_of_unknown_classes_give_no_accuracy(self):
        for names, classes in (NAMES, 4), (["8", "9", "10"], 3):
            self.write(names, classes)
            printed = self.compare("--data images")
            self.assertRegex(printed, "No accuracy is measured.*Pass --classes")
            self.assertNotRegex(printed, "accuracy .*->")
            self.assertIn("Pass --classes", self.compare("--data images --labels images", 1))

    def test_a_table_names_the_images(self):
        self.write(["all"] * 3)
        for pattern in "{}", "{}.png", "data\\images\\all\\{}.png":
            frame = pd.DataFrame({"file": map(pattern.format, range(8)), "label": Y})
            frame[::-1].to_csv("y.csv", index=False)
            self.assertAllRight("--data images --labels y.csv")
        frame[1:].to_csv("y.csv")
        self.assertIn("each image once", self.compare("--data images --labels y.csv", 1))


class CompiledLossTest(LabelsTestCase):
    def setUp(self):
        super().setUp()
        self.loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        np.save("x.npy", self.x)
        np.save("y.npy", np.argmax(self.model(self.x), 1))

    def test_compress_writes_what_the_function_does(self):
        self.model.compile("adam", self.loss)
        self.model.save("model.keras")
        printed = self.run_command("compress model.keras --calibration x.npy -o a.safetensors")
        self.assertIn("divergence", printed)
        small = wb.compress(self.model, bits=4, calibration_data=self.x)
        self.assertSameBits(wb.export.load_packed("a.safetensors"), wb.strip_clustering(small))

    @helpers.quick
    def test_compare_scores_as_evaluate_does(self):
        self.model.compile(
            "adam", self.loss, metrics=[keras.metrics.SparseTopKCategoricalAccuracy(2)]
        )
        self.save(self.model)
        loss, _ = self.model.evaluate(self.x, np.load("y.npy"), verbose=0)
        printed = self.compare("--data x.npy --labels y.npy")
        self.assertRegex(printed, rf"loss +{loss:.4g} ->")
        self.assertRegex(printed, r"top_k_categorical_accuracy +1 ->")

    def test_the_loss_and_accuracy_as_keras_2_stores_them(self):
        self.save(self.model)
        keras.saving.save_model(self.model, "model.h5")
        loss = {"reduction": "auto", "from_logits": True, "fn": "sparse_categorical_crossentropy"}
        metric = {"name": "accuracy", "dtype": "float32", "fn": "categorical_accuracy"}
        config = {
            "loss": {"class_name": "SparseCategoricalCrossentropy", "config": loss},
            "metrics": [[{"class_name": "MeanMetricWrapper", "config": metric}]],
        }
        with h5py.File("model.h5", "a") as file:
            file.attrs["training_config"] = json.dumps(config)
        printed = self.run_command("compare model.h5 copy.keras --data x.npy --labels y.npy")
        expected = self.loss(np.load("y.npy"), self.model(self.x))
        self.assertRegex(printed, rf"loss +{expected:.4g} ->")
        self.assertRegex(printed, r"\naccuracy +1 ->")

    def test_an_unknown_metric_does_not_hide_the_loss(self):
        def mine(y, scores):
            return y

        self.model.compile("adam", self.loss, metrics=[mine])
        self.save(self.model)
        printed = self.compare("--data x.npy --labels y.npy")
        self.assertRegex(printed, r"(?s)divergence.*accuracy +1 ->.*mine.*--import")


if __name__ == "__main__":
    tf.test.main()
