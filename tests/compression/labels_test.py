"""`compare` scores labels as what they are, whichever form the model's loss takes."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers

X = helpers.normal(40, 3)
Y = np.random.default_rng(0).integers(3, size=40)
ACCURACY = np.mean(X.argmax(1) == Y)


def metrics(model, *arguments):
    return {name: old for name, (old, _) in wb.compare(model, model, *arguments).metrics.items()}


def classifier(loss):
    model = helpers.sequential((3,), layers.Softmax())
    if loss:
        model.compile(loss=loss, metrics=["accuracy"])
    return model


@helpers.quick
class LabelsTest(helpers.TestCase):
    @parameterized.parameters(None, "categorical_crossentropy", "sparse_categorical_crossentropy")
    def test_each_form_gives_one_accuracy_and_others_none(self, loss):
        model = classifier(loss)
        for labels in Y, Y[:, None] * 1.0, np.eye(3)[Y]:
            self.assertAllClose(metrics(model, X, labels)["accuracy"], ACCURACY)
        for labels, message in [
            (Y + 1, "A label is 3"),
            (np.array(["a", "b", "c"])[Y], "are names"),
            (np.stack([Y, Y], 1), "do not fit the outputs"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                metrics(model, X, labels)

    def test_two_classes_are_0_and_1(self):
        model = helpers.sequential((3,), layers.Dense(1, "sigmoid"))
        model.compile(loss="binary_crossentropy", metrics=["accuracy"])
        with self.assertRaisesRegex(ValueError, "from 1 to 2, .* need 0 or 1"):
            metrics(model, X, Y % 2 + 1)
        # The first batch alone would pass for 0 and 1.
        model = helpers.sequential((3,), layers.Dense(1, "sigmoid"))
        data = tf.data.Dataset.from_tensor_slices((X, np.sort(Y % 2 + 1))).batch(4)
        with self.assertRaisesRegex(ValueError, "need 0 or 1"):
            metrics(model, data)

    def test_labels_that_do_not_count_may_be_anything(self):
        padded, kept = np.where(Y == 2, -1, Y), Y != 2
        data = tf.data.Dataset.from_tensors((X, padded, kept * 1.0))
        self.assertIn("accuracy", metrics(classifier(None), data))
        model = classifier(keras.losses.SparseCategoricalCrossentropy(ignore_class=-1))
        self.assertAllClose(
            metrics(model, X, padded)["loss"], model.evaluate(X, padded, 40, verbose=0)[0]
        )

    def test_labels_go_to_the_outputs_of_their_names(self):
        x = keras.Input((3,))
        model = keras.Model(x, [layers.Softmax(name="z")(x), layers.Identity(name="a")(x)])
        found = metrics(model, X, {"a": X + 1, "z": Y})
        self.assertAllClose(found, {"z_accuracy": ACCURACY, "a_mean_squared_error": 1})


if __name__ == "__main__":
    tf.test.main()
